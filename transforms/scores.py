"""Reads what happens to attention scores between the product of queries and keys and the softmax."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from autodeploy.transforms.contraction import PRODUCTS
from autodeploy.transforms.graph import (
    RESHAPE,
    args_of,
    arguments,
    aten,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    numel,
    op_name,
    shape,
    source,
    val,
)
from autodeploy.transforms.masks import HIDDEN, Term
from autodeploy.transforms.pattern import is_float_cast
from autodeploy.transforms.probe import number
from autodeploy.transforms.rewrite import Miss, require

_MAX_STEPS = 16


def path_to_product(node: Node, budget: int = _MAX_STEPS) -> list[Node] | None:
    """The element-wise ops and reshapes from `node` back to a product of as many elements, that product included."""
    if is_op(node, *PRODUCTS):
        return [node]
    if budget and (is_pointwise(node) or is_op(node, RESHAPE)):
        for x in node.all_input_nodes:
            fits = is_tensor(x) and val(x).is_floating_point() and numel(x) == numel(node) and not is_static(x)
            if fits and (path := path_to_product(x, budget - 1)):
                return [node, *path]
    return None


def scaling(node: Node) -> tuple[Node, float] | None:
    """The tensor that `node` multiplies by a constant other than 0, and that constant."""
    if is_op(node, aten.mul):
        for x, other in (args_of(node), args_of(node)[::-1]):
            if is_tensor(x) and shape(x) == shape(node) and (factor := number(other)):
                return x, factor
    if is_op(node, aten.div.Tensor, aten.div.Scalar) and (divisor := number(node.args[1])):
        return (source(node), 1 / divisor) if shape(source(node)) == shape(node) else None
    return None


@dataclass
class Scores:
    """`terms(softcap(scale * gains * q @ k))`. Each tensor is listed with the node against which it broadcasts."""

    scale: float = 1.0
    softcap: float | None = None
    terms: list[tuple[Term, Node]] = field(default_factory=list)
    gains: list[tuple[Any, Node, Node]] = field(default_factory=list)
    """Multiplications and divisions by a tensor that is the same for all keys, such as a learned temperature."""
    extra: list[Node] = field(default_factory=list)
    """Nodes beside the path that also read the scores."""

    @staticmethod
    def read(path: list[Node], key_axis: int) -> "Scores":
        """Walks back from the softmax, so `scale` holds the factors that come after the current node."""
        scores = Scores()
        for node, x in itertools.pairwise(path):
            if (scaled := scaling(node)) and scaled[0] is x:
                scores.scale *= scaled[1]
            elif not is_float_cast(node) and not is_op(node, aten.clone, RESHAPE):
                scores._step(node, x, key_axis)
        return scores

    def _step(self, node: Node, x: Node, key_axis: int) -> None:
        other: Any = next((arg for arg in node.args[:2] if arg is not x), None)
        if is_op(node, aten.tanh) and self.softcap is None and not self.gains:
            self.softcap = abs(self.scale)
        elif is_tensor(other) and is_op(node, aten.mul) and _size(other, key_axis) != 1:
            require(self.softcap is None and not self.gains, "it scales each key's score")
            self.terms.insert(0, (Term("times", other, 1.0), node))
        elif is_tensor(other) and (is_op(node, aten.mul) or (is_op(node, aten.div.Tensor) and source(node) is x)):
            require(_size(other, key_axis) == 1, "it scales each key's score")
            self.gains.append((node.target, other, node))
        elif (
            is_op(node, aten.sub)
            and source(node) is x
            and self.softcap is None
            and (peak := _row_maximum(other, x, key_axis))
        ):
            self.extra += peak
        else:
            term = self._term(node, x, other)
            require(self.softcap is None and not self.gains, "its mask comes before its soft cap or a learned scale")
            self.terms.insert(0, (term, node))

    def _term(self, node: Node, x: Node, other: Any) -> Term:
        args, subtracts = arguments(node), is_op(node, aten.sub) and source(node) is x
        if is_tensor(other) and args.get("alpha") == 1 and (is_op(node, aten.add) or subtracts):
            return Term("add", other, self.scale if is_op(node, aten.add) else -self.scale)
        if is_op(node, aten.masked_fill):
            term = Term("hide", args["mask"], args["value"])
        elif is_op(node, aten.where):
            kept = args["self"] is x
            term = Term("keep" if kept else "hide", args["condition"], args["other" if kept else "self"])
        elif is_op(node, aten.maximum, aten.max.other, aten.clamp_min, aten.clamp) and args.get("max") is None:
            term = Term("floor", None, args.get("min", other))
        else:
            raise Miss(f"its scores go through `{op_name(node)}`, which is no scale, soft cap or mask")
        value = number(term.number)
        if value is None or self.scale < 0 or not value * self.scale <= HIDDEN:
            what = "a tensor" if value is None else f"{value * self.scale:g}"
            raise Miss(f"it sets some scores to {what}, which does not hide them")
        return term._replace(number=value * self.scale)


def _size(node: Node, axis: int) -> Any:
    return shape(node)[axis] if val(node).ndim >= -axis else 1


def _row_maximum(node: Any, x: Node, key_axis: int) -> list[Node]:
    """The nodes of `x.max(keys, keepdim=True)`. A softmax is the same with or without it subtracted."""
    nodes = [node, source(node)] if is_op(node, operator.getitem) and node.args[1] == 0 else [node]
    if not is_op(nodes[-1], aten.amax, aten.max.dim) or source(nodes[-1]) is not x:
        return []
    args = arguments(nodes[-1])
    axes = args["dim"] if isinstance(args["dim"], list) else [args["dim"]]
    return nodes if args["keepdim"] and axes in ([key_axis], [key_axis + val(x).ndim]) else []
