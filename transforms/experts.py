"""Finds the experts' own networks in a mixture: two products around an activation, however weights are picked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import Activation
from autodeploy.transforms.activation import identify_activation
from autodeploy.transforms.contraction import Contraction
from autodeploy.transforms.graph import (
    LINEAR,
    PERMUTE,
    RESHAPE,
    SLICE,
    Builder,
    ancestors,
    args_of,
    arguments,
    aten,
    inputs_of,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    numel,
    shape,
    source,
    val,
)
from autodeploy.transforms.pattern import is_float_cast

_MAX_DEPTH = 24  # of an activation


class Picked(NamedTuple):
    """A weight or a bias: `stored` itself, or `stored[rows]`."""

    stored: Node
    rows: Node | None = None
    transposed: bool = False

    @staticmethod
    def of(node: Any, rank: int) -> "Picked | None":
        """`rank` is 2 for a weight and 1 for a bias."""
        if not is_tensor(node) or not val(node).is_floating_point():
            return None
        if is_static(node):
            return Picked(node)
        if is_op(node, aten.index, aten.index_select, aten.embedding):
            args = arguments(node)
            rows = args.get("indices", args.get("index"))
            rows = rows if isinstance(rows, list) else [rows]
            whole = len(rows) == 1 and args.get("dim", 0) == 0 and val(source(node)).ndim == rank + 1
            return Picked(source(node), rows[0]) if whole and is_static(source(node)) else None
        if is_op(node, RESHAPE) and (rank == 1 or shape(node)[-2:] == shape(source(node))[-2:]):
            return Picked.of(source(node), rank)
        if is_op(node, PERMUTE) and rank == 2 and (inner := Picked.of(source(node), rank)):
            *lead, last, second_last = arguments(node)["dims"]
            swaps = [*lead, second_last, last] == list(range(val(node).ndim))
            return inner._replace(transposed=not inner.transposed) if swaps else None
        return None


class Product(NamedTuple):
    """A product of rows with a weight, which is one expert's matrix or a stack of them."""

    node: Node
    contraction: Contraction
    position: int
    """Of the weight among the operands."""
    weight: Picked
    inputs_last: bool
    """Whether the weight, as the product sees it, is (..., outputs, inputs)."""

    @staticmethod
    def of(node: Node) -> "Product | None":
        if is_op(node, aten._grouped_mm) and val(source(node)).ndim == 2:
            contraction: Contraction | None = Contraction([*arguments(node).values()][:2], ["tk", "tkj"], "tj")
        else:
            contraction = Contraction.of(node)
        picked = [Picked.of(x, 2) for x in contraction.operands] if contraction else []
        if contraction is None or len(picked) - picked.count(None) != 1:
            return None
        position, weight = next((i, weight) for i, weight in enumerate(picked) if weight)
        kept = [label in contraction.result for label in contraction.labels[position][-2:]]
        if sorted(kept) != [False, True] or val(weight.stored).ndim > 3:
            return None
        return Product(node, contraction, position, weight, kept[0])

    @property
    def is_stacked(self) -> bool:
        return val(self.weight.stored).ndim == 3

    @property
    def sizes(self) -> tuple[int, int]:
        """Outputs and inputs."""
        first, second = shape(self.contraction.operands[self.position])[-2:]
        return (first, second) if self.inputs_last else (second, first)

    @property
    def rows(self) -> Node:
        """The operand that the weight is applied to."""
        operands, labels, _ = self.contraction
        summed = labels[self.position][-1 if self.inputs_last else -2]
        others = [i for i in range(len(operands)) if i != self.position]
        return operands[max(others, key=lambda i: summed in labels[i])]


def _passes_rows_on(node: Node) -> bool:
    """Whether `node` at most blanks whole rows. The probe checks that it blanks none that count."""
    blanks = is_op(node, aten.masked_fill) and shape(arguments(node)["mask"])[-1:] == (1,)
    return blanks or is_op(node, RESHAPE, PERMUTE) or is_float_cast(node)


class Projection(NamedTuple):
    """Some outputs of a product, with its bias."""

    product: Product
    bias: Node | None
    columns: range

    @staticmethod
    def of(node: Node) -> "Projection | None":
        bias, bounds = None, None
        while not (product := Product.of(node)):
            if is_op(node, aten.add.Tensor) and bias is None:
                orders = (args_of(node), args_of(node)[::-1])
                pairs = ((x, Picked.of(other, 1)) for x, other in orders if is_tensor(x))
                node, bias = next(((x, picked.stored) for x, picked in pairs if picked), (node, None))  # type: ignore
                if bias is None:
                    return None
            elif is_op(node, SLICE) and bounds is None and bias is None and len(node.all_input_nodes) == 1:
                node, bounds = source(node), args_of(node)[2:]
            elif _passes_rows_on(node):
                node = source(node)
            else:
                return None
        own = arguments(node).get("bias")
        if own is not None and (bias is not None or not is_static(own) or not is_op(node, LINEAR)):
            return None
        return Projection(product, own or bias, range(product.sizes[0])[slice(*bounds or (None,))])


class Expert(NamedTuple):
    """One expert's network, or that of all experts at once."""

    hidden: Node
    activation: list[Node]
    """The nodes that compute `hidden` from `inputs`."""
    inputs: dict[Node, Projection]
    down: Projection

    @staticmethod
    def of(down: Projection) -> "Expert | None":
        hidden = down.product.rows
        while is_op(hidden, RESHAPE, PERMUTE):
            hidden = source(hidden)
        region, frontier = set(), {hidden}
        for _ in range(_MAX_DEPTH):
            frontier = {x for x in frontier if (is_pointwise(x) or is_op(x, ops.activate)) and not Projection.of(x)}
            region |= frontier
            frontier = {parent for x in frontier for parent in x.all_input_nodes} - region
        nodes = ancestors([hidden], region.__contains__)
        inputs = {x: Projection.of(x) for x in inputs_of(nodes)}
        return Expert(hidden, nodes, inputs, down) if 0 < len(inputs) <= 2 and all(inputs.values()) else None  # type: ignore

    def identify(self) -> tuple[Activation, list[Projection]]:
        """Its activation, and the projections that feed it, the gate first."""
        if len(self.activation) == 1 and is_op(self.hidden, ops.activate):
            return Activation.parse(arguments(self.hidden)["activation"]), list(self.inputs.values())
        activation, ordered = identify_activation(self.hidden, self.activation, list(self.inputs))
        return activation, [self.inputs[x] for x in ordered]


def _stack(emit: Builder, tensors: Sequence[Node]) -> Node:
    """Undoes `w[0], w[1], ...` where it can, and so copies nothing."""
    if all(is_op(x, PERMUTE) and x.args[1] == [1, 0] for x in tensors):
        return emit.permute(_stack(emit, [source(x) for x in tensors]), (0, 2, 1))
    whole = source(tensors[0]) if is_op(tensors[0], aten.select) else None
    in_order = all(is_op(x, aten.select) and x.args == (whole, 0, i) for i, x in enumerate(tensors))
    return whole if whole and in_order and shape(whole)[0] == len(tensors) else emit(aten.stack.default, list(tensors))


def stacked_parameters(emit: Builder, parts: Sequence[Sequence[Projection]], count: int) -> tuple[Node, Node | None]:
    """The weight and bias for `moe`. Each part, such as the gate, has a projection for every expert, or one for all."""
    if len(parts) == 2:
        (gate, *_), (up, *_) = parts
        whole = range(gate.product.sizes[0])
        shared = all(a.product.node is b.product.node and a.bias is b.bias for a, b in zip(*parts, strict=True))
        if shared and [*gate.columns, *up.columns] == list(whole):
            parts = [[projection._replace(columns=whole) for projection in parts[0]]]

    weights, biases = [], []
    for part in parts:
        product, _, columns = part[0]
        stored = [projection.product.weight.stored for projection in part]
        weight = stored[0] if product.is_stacked else _stack(emit, stored)
        weight = emit.permute(weight, (0, 1, 2) if product.inputs_last != product.weight.transposed else (0, 2, 1))
        bounds = (1, columns.start, columns.stop, columns.step)
        weights.append(emit(SLICE, weight, *bounds))
        if part[0].bias is not None:
            bias = part[0].bias if product.is_stacked else _stack(emit, [projection.bias for projection in part])  # type: ignore
            biases.append(emit(SLICE, emit.reshape(bias, (count, numel(bias) // count)), *bounds))
    return emit(aten.cat.default, weights, 1), emit(aten.cat.default, biases, 1) if biases else None
