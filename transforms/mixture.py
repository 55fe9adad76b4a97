"""Follows a router's choice forward, to the experts that it selects and the node where their outputs are summed."""

import heapq
import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.contraction import PRODUCTS
from autodeploy.transforms.experts import Expert, Picked, Product, Projection
from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    RESHAPE,
    SLICE,
    arguments,
    aten,
    is_op,
    is_pointwise,
    is_tensor,
    numel,
    shape,
    source,
    val,
)

CHOOSING = (aten.topk, aten.argmax, aten.max.dim)
COMPARING = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.clamp, aten.clamp_max, aten.clamp_min)
COUNTING = (
    *(aten.arange, aten.argsort, aten.nonzero, aten.nonzero_numpy, aten.where.default, aten.cumsum, aten.histc),
    *(aten.bincount, aten.scatter_add, aten.index_add),
)
_WEIGHTING = (aten.mul, aten.where, aten.masked_fill, *PRODUCTS)
_ARRANGING = (RESHAPE, PERMUTE, CAST, aten.stack, aten.cat, aten.select, aten.index, aten.gather, aten.take_along_dim)
PLUMBING = (
    *(*_WEIGHTING, *_ARRANGING, *COMPARING, *COUNTING, SLICE, aten.expand, aten.repeat, aten.repeat_interleave),
    *(aten.add, aten.sum, aten.any, aten.one_hot, aten.index_select, aten.embedding, aten.index_put, aten.index_copy),
    *(aten.scatter, aten.sort, aten.floor_divide, aten.div.Tensor_mode, aten.clone, aten.contiguous, aten.copy),
    *(aten.logical_not, aten.bitwise_not, aten.sym_size, operator.getitem),
)
"""What may carry tokens to experts and results back."""


@dataclass
class Mixture:
    choice: Node
    ids: Node
    """The chosen experts: (..., k), or (...) for a single one."""
    experts: list[Expert]
    routed: set[Node]
    """The nodes that depend on the choice."""
    results: set[Node]
    """The nodes that depend on an expert's output."""

    @property
    def count(self) -> int:
        """The number of experts that the router chooses among."""
        return shape(source(self.choice))[arguments(self.choice)["dim"]]

    @property
    def tokens(self) -> Any:
        return numel(source(self.choice)) // self.count

    @property
    def k(self) -> int:
        return arguments(self.choice).get("k", 1)

    @property
    def width(self) -> int:
        return self.experts[0].down.product.sizes[0]


def _expert_ending_at(node: Node) -> Expert | None:
    product = Product.of(node)
    if product is None:
        return None
    while len(node.users) == 1 and (wider := Projection.of(user := next(iter(node.users)))):
        if len(wider.columns) < product.sizes[0]:
            break
        node = user  # its bias may follow
    return (down := Projection.of(node)) and Expert.of(down)


def _unrouted_experts(node: Node, path: set[Node]) -> list[Expert]:
    """The experts, run on every token, whose outputs `node` holds. `path` gains the nodes in between."""
    if Product.of(node):
        found = [expert] if (expert := _expert_ending_at(node)) else []
    elif is_op(node, *_ARRANGING) or (is_op(node, aten.add) and any(Picked.of(x, 1) for x in node.args)):
        found = [expert for x in node.all_input_nodes for expert in _unrouted_experts(x, path)]
    else:
        return []
    path.update([node] if found else [])
    return found


def find_mixture(choice: Node) -> tuple[Node, Mixture] | None:
    """The mixture that the top-k `choice` routes, if there is one, and its last node."""
    picks = (user for user in choice.users if user.target is operator.getitem and user.args[1] == 1)
    ids = choice if is_op(choice, aten.argmax) else next(picks, None)
    if ids is None or arguments(choice)["dim"] is None:
        return None
    experts: dict[Node, Expert] = {}
    held: dict[Node, frozenset[Node]] = {}  # the down products whose results each node holds
    results: set[Node] = set()
    routed, pending = {choice}, sorted(choice.users)
    while pending:
        node = heapq.heappop(pending)
        inherited = frozenset().union(*(held.get(x, ()) for x in node.all_input_nodes))
        computes = is_pointwise(node) or is_op(node, aten.softmax, ops.activate) or Product.of(node)
        carries = is_op(node, *PLUMBING) and not Product.of(node)
        if node in routed or not (carries or (computes and not inherited)):
            continue
        found = [expert] if (expert := _expert_ending_at(node)) else []
        if not found and is_op(node, *_WEIGHTING, *_ARRANGING) and not Product.of(node):
            unrouted = [x for x in node.all_input_nodes if x not in routed]
            found = [expert for x in unrouted for expert in _unrouted_experts(x, results)]
        experts |= {expert.down.product.node: expert for expert in found}
        held[node] = inherited | {expert.down.product.node for expert in found}
        routed.add(node)
        results.update([node] if held[node] else [])
        for user in node.users:
            heapq.heappush(pending, user)
    if not experts:
        return None

    mixture = Mixture(choice, ids, [experts[node] for node in sorted(experts)], routed, results)
    if not isinstance(mixture.count, int):
        return None

    def is_last(node: Node) -> bool:
        whole = is_tensor(node) and len(held[node]) == len(experts) and val(node).is_floating_point()
        if not whole or numel(node) != mixture.tokens * mixture.width:
            return False
        return not any(_still_routes(user, node, mixture) for user in node.users)

    root = next(filter(is_last, sorted(held)), None)
    return None if root is None else (root, mixture)


def _still_routes(user: Node, node: Node, mixture: Mixture) -> bool:
    """With one expert a token, rows have the result's size before they are weighted and back in order."""
    if is_op(user, RESHAPE, CAST) or Projection.of(user):
        return any(_still_routes(later, user, mixture) for later in user.users)
    return user in mixture.routed and any(x is not node and x in mixture.routed for x in user.all_input_nodes)
