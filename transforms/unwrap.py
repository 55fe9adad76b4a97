"""Removes what export puts around a model's own ops."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from autodeploy.transforms.graph import (
    ancestors,
    aten,
    attribute,
    calls,
    erase_unused,
    is_op,
    is_tensor,
    numel,
    placeholders,
    source,
    val,
)
from autodeploy.transforms.pattern import capture, fits, op, through


def inline_grad_regions(gm: GraphModule) -> None:
    """Export wraps `no_grad` and `autocast` blocks as subgraphs. Only an enabled autocast changes the result."""
    higher = torch.ops.higher_order
    while wrapper := next(
        (
            node
            for node in gm.graph.nodes
            if node.target is higher.wrap_with_set_grad_enabled
            or (node.target is higher.wrap_with_autocast and not node.args[2])
        ),
        None,
    ):
        holder, *operands = wrapper.args[1 if wrapper.target is higher.wrap_with_set_grad_enabled else 4 :]
        inner = attribute(gm, holder).graph
        with gm.graph.inserting_before(wrapper):
            copies = dict(zip(placeholders(inner), operands, strict=True))
            results: Any = gm.graph.graph_copy(inner, copies)
        for original, copy in copies.items():
            if original.op == "get_attr":
                copy.target = f"{holder.target}.{original.target}"
        for user in list(wrapper.users):
            user.replace_all_uses_with(results[user.args[1]])
            gm.graph.erase_node(user)
        gm.graph.erase_node(wrapper)
        erase_unused(holder)


def drop_assertions(gm: GraphModule) -> None:
    """Checks of a tensor's dtype or size would keep it alive after a pass has replaced it."""
    for node in calls(gm, aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size):
        condition = ancestors(node.all_input_nodes, lambda parent: not is_tensor(parent))
        on_data = any(is_op(part, aten.item, aten._local_scalar_dense) for part in condition)
        if not on_data or _bounds_a_count(source(node)):
            gm.graph.erase_node(node)


def _bounds_a_count(condition: Node) -> bool:
    """Whether it says that no more flags are set than there are, which always holds."""
    count = through(lambda node: is_op(node, aten.to), op(aten.sum, capture("flags"), ...))
    pattern = op(operator.le, op(aten.item, count | op(aten.max.default, count)), capture("most"))
    return any(
        val(found["flags"]).dtype == torch.bool and str(numel(found["flags"])) == str(map_arg(found["most"], val))
        for found in (binding.captures for binding in fits(pattern, condition))
    )
