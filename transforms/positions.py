"""Turns whatever depends on positions alone, such as RoPE's cos and sin, into table look-ups."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    ancestors,
    aten,
    attribute,
    is_op,
    is_static,
    is_tensor,
    is_view,
    placeholders,
    shape,
    val,
)
from autodeploy.transforms.pattern import capture
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, rewrite
from autodeploy.transforms.tokenwise import token_places


def _of_positions_alone(gm: GraphModule, position_ids: Node) -> set[Node]:
    """The nodes that read positions and constants, but no token id and no learned weight."""
    found, fixed = {position_ids}, set()
    for node in gm.graph.nodes:
        if node.op == "get_attr" and not isinstance(attribute(gm, node), torch.nn.Parameter):
            fixed.add(node)
        elif is_op(node, ops.sequence_lengths):
            continue
        elif node.op == "call_function" and all(x in found or x in fixed for x in node.all_input_nodes):
            (fixed if is_static(node) else found).add(node)
    return {node for node in found if not is_op(node, aten.sym_size)} if len(found) > 1 else set()


@graph_pass
def tabulate_positions(gm: GraphModule, *, max_seq_len: int) -> Report:
    """Run the model's own position code once for all positions. The graph's second input must be `position_ids`."""
    position_ids = placeholders(gm.graph)[1]
    places, positional = token_places(gm), _of_positions_alone(gm, position_ids)

    def is_result(node: Node) -> bool:
        tabular = node in positional and node in places and is_tensor(node) and val(node).is_floating_point()
        return tabular and any(user not in positional for user in node.users)

    def replace(match: Match) -> Node | None:
        root, emit, axis = match.root, match.emit, places[match.root].axis
        region = ancestors([root], lambda node: not is_static(node) and node is not position_ids)
        if shape(root)[axis] != shape(position_ids)[1] or not all(node in positional for node in region):
            return None
        if sum(not is_view(node) for node in region) < 2:
            return None
        every = emit(aten.arange.default, max_seq_len, device=val(position_ids).device)
        copies: dict[Node, Any] = {position_ids: emit.reshape(every, (1, max_seq_len))}
        for node in region:
            args, kwargs = map_arg((node.args, node.kwargs), lambda parent: copies.get(parent, parent))
            copies[node] = emit(node.target, *args, **kwargs)

        order = [axis, *(other for other in range(val(root).ndim) if other != axis)]
        sizes = [shape(root)[other] for other in order]
        table = emit.reshape(emit.permute(copies[root], order), (max_seq_len, math.prod(sizes[1:])))
        rows = emit(aten.embedding.default, table, position_ids)
        if math.prod(shape(root)[:axis]) == 1:
            return emit.reshape(rows, shape(root))
        return emit.permute(emit.reshape(rows, sizes), [order.index(other) for other in range(len(order))])

    return rewrite(gm, capture("root", where=is_result), replace)
