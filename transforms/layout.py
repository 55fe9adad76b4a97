"""Moves a permute past the ops that do not care about it, until it meets the permute that undoes it."""

from typing import Any

from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    SLICE,
    Builder,
    args_of,
    arguments,
    aten,
    is_op,
    is_static,
    shape,
    source,
    val,
)


def _passes_it_on(user: Node) -> bool:
    if is_op(user, SLICE):
        return all(map(_passes_it_on, user.users))
    if is_op(user, aten.cat.default):
        return any(is_op(x, PERMUTE, ops.rope) for x in source(user)) or all(map(_passes_it_on, user.users))
    return is_op(user, PERMUTE, ops.rope, ops.rms_norm)


def sink_permute(node: Node, emit: Builder) -> Node | None:
    """`f(permute(x))` as `permute(f(x))`, for permutes that keep the last axis in place."""
    if not is_op(node, ops.rope, ops.rms_norm, SLICE, CAST, aten.cat.default, aten.mul.Tensor) or is_static(node):
        return None
    if is_op(node, SLICE) and not _passes_it_on(node):
        return None  # the halves of a rotation that is not yet recognised must stay slices of one tensor
    operands = source(node) if is_op(node, aten.cat) else [source(node)]
    orders = [list(args_of(x)[1]) if is_op(x, PERMUTE) else None for x in operands]
    order = next(filter(None, orders), None)
    if order is None or order[-1] != len(order) - 1 or (is_op(node, aten.mul) and isinstance(node.args[1], Node)):
        return None
    inverse = [order.index(axis) for axis in range(len(order))]
    undone_next = all(is_op(user, PERMUTE) and list(args_of(user)[1]) == inverse for user in node.users)
    if orders.count(order) < len(orders) and not undone_next:
        return None

    args: dict[str, Any] = arguments(node)
    plain = [source(x) if own == order else emit.permute(x, inverse) for x, own in zip(operands, orders, strict=True)]
    args[next(iter(args))] = plain if is_op(node, aten.cat) else plain[0]
    if "dim" in args:
        args["dim"] = order[args["dim"]]
    if is_op(node, ops.rope):
        for name in ("cos", "sin"):
            args[name] = emit.permute(emit.with_rank(args[name], len(order)), inverse)
    return emit.with_value(val(node), PERMUTE, emit(node.target, *args.values()), order)


def lift_permute(node: Node, emit: Builder) -> Node | None:
    """`permute(expand(x))` as `expand(reshape(x))`, where the permute moves only axes that are broadcast."""
    if not is_op(node, PERMUTE) or not is_op(source(node), aten.expand):
        return None
    x, order = source(source(node)), arguments(node)["dims"]
    occupied = [axis for axis in order if shape(x)[axis] != 1]
    if occupied != sorted(occupied):
        return None
    return emit.expand(emit.reshape(x, [shape(x)[axis] for axis in order]), shape(node))
