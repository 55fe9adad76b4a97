"""Moves a permute past the ops that do not care about it, until it meets the permute that undoes it."""

from typing import Any

from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    SLICE,
    Builder,
    arguments,
    aten,
    is_op,
    is_static,
    source,
    val,
)


def _passes_it_on(user: Node) -> bool:
    if is_op(user, SLICE):
        return all(map(_passes_it_on, user.users))
    if is_op(user, aten.cat.default):
        return any(is_op(x, PERMUTE, ops.rope) for x in source(user))
    return is_op(user, PERMUTE, ops.rope, ops.rms_norm)


def sink_permute(node: Node, emit: Builder) -> Node | None:
    """`f(permute(x))` as `permute(f(x))`, for permutes that keep the last axis in place."""
    if not is_op(node, ops.rope, ops.rms_norm, SLICE, CAST, aten.cat.default, aten.mul.Tensor) or is_static(node):
        return None
    if is_op(node, SLICE) and not _passes_it_on(node):
        return None  # the halves of a rotation that is not yet recognised must stay slices of one tensor
    operands = source(node) if is_op(node, aten.cat) else [source(node)]
    if not all(is_op(x, PERMUTE) and x.args[1] == operands[0].args[1] for x in operands):
        return None
    order = list(operands[0].args[1])
    if order[-1] != len(order) - 1:
        return None

    args: dict[str, Any] = arguments(node)
    args[next(iter(args))] = [source(x) for x in operands] if is_op(node, aten.cat) else source(operands[0])
    if is_op(node, aten.mul) and isinstance(args["other"], Node):
        return None
    if "dim" in args:
        args["dim"] = order[args["dim"]]
    if is_op(node, ops.rope):
        inverse = [order.index(axis) for axis in range(len(order))]
        for name in ("cos", "sin"):
            args[name] = emit.permute(emit.with_rank(args[name], len(order)), inverse)
    return emit.with_value(val(node), PERMUTE, emit(node.target, *args.values()), order)
