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


def sink_permute(node: Node, emit: Builder) -> Node | None:
    """`f(permute(x))` as `permute(f(x))`, for permutes that keep the last axis in place."""
    if not is_op(node, ops.rope, ops.rms_norm, SLICE, CAST, aten.cat.default, aten.mul.Tensor) or is_static(node):
        return None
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
