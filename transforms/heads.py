"""Brings attention's operands into the op's layout, (batch, tokens, heads, size), without repeated heads."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    PERMUTE,
    RESHAPE,
    Builder,
    ancestors,
    arguments,
    aten,
    calls,
    is_op,
    numel,
    shape,
    source,
    val,
    writes,
)
from autodeploy.transforms.pattern import is_float_cast

SWAP = (0, 2, 1, 3)
"""Between heads before tokens and tokens before heads."""


def batch_and_heads(q: Node, lead: Sequence[Any]) -> tuple[Any, Any]:
    """Splits the axes before the tokens in two. Any split is correct; this one tends to undo the model's reshapes."""
    if len(lead) == 1 and is_op(q, RESHAPE) and val(source(q)).ndim == 4 and shape(source(q))[2:] == shape(q)[1:]:
        lead = shape(source(q))[:2] if numel(q) == lead[0] * math.prod(shape(q)[1:]) else lead
    elif len(lead) == 1 and is_op(q, PERMUTE):
        return 1, lead[0]
    return math.prod(lead[:1]), math.prod(lead[1:])


def with_four_axes(emit: Builder, x: Node, lead: Sequence[Any], folded: tuple[Any, Any]) -> Node:
    """`x`, which broadcasts against (*lead, rows, columns), as (*folded, rows, columns)."""
    x = emit.with_rank(x, len(lead) + 2)
    return emit.reshape(emit.expand(x, (*lead, *shape(x)[-2:])), (*folded, *shape(x)[-2:]))


def _distinct_heads(emit: Builder, x: Node, axis: int) -> Node:
    """`x` without the consecutive copies of each head along `axis`. A `repeat` tiles the heads instead, and stays."""
    if is_op(x, PERMUTE) or is_float_cast(x):
        inner = _distinct_heads(emit, source(x), arguments(x)["dims"][axis] if is_op(x, PERMUTE) else axis)
        return x if inner is source(x) else emit(x.target, inner, *x.args[1:])
    if is_op(x, ops.rope) and axis < val(x).ndim - 1:
        tables = [arguments(x)[name] for name in ("cos", "sin")]
        alike = all((*[1] * val(x).ndim, *shape(table))[axis - val(x).ndim] == 1 for table in tables)
        inner = _distinct_heads(emit, source(x), axis) if alike else source(x)
        return x if inner is source(x) else emit(x.target, inner, *x.args[1:])
    if is_op(x, aten.repeat_interleave.self_int) and arguments(x)["dim"] in (axis, axis - val(x).ndim):
        return _distinct_heads(emit, source(x), axis)

    copied = source(x) if is_op(x, RESHAPE) else x
    if not is_op(copied, aten.expand, aten.repeat, aten.repeat_interleave.self_int):
        return x
    before, after = shape(source(copied)), shape(copied)
    grown = [i for i in range(len(after)) if before[i] != after[i]] if len(before) == len(after) else []
    if len(grown) != 1 or not (before[grown[0]] == 1 or is_op(copied, aten.repeat_interleave)):
        return x
    copies = after[grown[0]] // before[grown[0]]
    one_head_apart = math.prod(after[grown[0] + 1 :]) == math.prod(shape(x)[axis + 1 :])
    if not one_head_apart or shape(x)[axis] % copies != 0:
        return x
    sizes = [size // copies if i == axis else size for i, size in enumerate(shape(x))]
    return _distinct_heads(emit, emit.reshape(source(copied), sizes), axis)


def share_repeated_heads(gm: GraphModule) -> None:
    """The ops share a head among consecutive heads by themselves."""
    writers = [node for node in gm.graph.nodes if writes(node)]
    for node in calls(gm, ops.attention, ops.recurrence):
        emit, args, names = Builder(node), arguments(node), "kv" if is_op(node, ops.attention) else "qk"
        k, v = (_distinct_heads(emit, args[name], 2) for name in names)
        read = [x for x in ancestors([k, v], emit.made.__contains__) for x in x.all_input_nodes] + [k, v]
        overwritten = any(min(read) < writer < node for writer in writers)
        if shape(k)[2] == shape(v)[2] and not overwritten:
            node.args, node.kwargs = tuple((args | dict(zip(names, (k, v), strict=True))).values()), {}
