"""Recognises positions that a model counts for itself, from the sequence's length, and takes them from `position_ids`.

For one whole sequence each rewrite is an identity. `prove_tokenwise` then decides whether the result can be batched.
"""

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import running_count
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.encoders import encoder_inputs
from autodeploy.transforms.graph import (
    CAST,
    SLICE,
    Builder,
    arguments,
    aten,
    is_op,
    is_static,
    placeholders,
    shape,
    source,
    val,
)
from autodeploy.transforms.pattern import op
from autodeploy.transforms.probe import number, uniform_value
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite

_NO_FLAGS = "it sums something other than flags over the tokens"


def _line(emit: Builder, positions: Node, start: float | None, step: float | None) -> Node:
    """`start + step * position`, for each token."""
    require(start is not None and step is not None, "it counts back from the sequence's end")
    line = emit.reshape(positions, shape(positions)[1:])
    line = line if step == 1 else emit(aten.mul.Tensor, line, step)
    return line if start == 0 else emit(aten.add.Tensor, line, start)


def _is_flag(node: Node) -> bool:
    return val(node).dtype == torch.bool or (is_op(node, CAST) and _is_flag(source(node)))


def _running_count(emit: Builder, flags: Node, positions: Node) -> Node:
    """A recurrence that never decays. Its float32 state counts exactly up to 2**24."""
    values = emit.reshape(emit.cast(flags, torch.float32), (*shape(flags), 1, 1))
    ones = emit(aten.ones_like.default, values)
    decay = emit.reshape(emit(aten.zeros_like.default, values), (*shape(values), 1))
    counts = emit.reshape(emit(ops.recurrence, ones, ones, values, decay, ones), shape(flags))
    # No real count is changed. While kernels compile, their results hold anything, and these will index a table.
    counts = emit(aten.clamp_min.default, emit.cast(counts, torch.int64), 0)
    return emit(aten.minimum.default, counts, emit(aten.add.Tensor, positions, 1))


@graph_pass
def match_positions(gm: GraphModule) -> Report:
    """Rewrite `arange(length)`, `table[:length]` and running counts. The graph's second input is `position_ids`."""
    own = placeholders(gm.graph)[1]
    by_count = {shape(node)[1]: node for node in (own, *encoder_inputs(gm)[1:])}

    def replace(match: Match) -> Node | None:
        root, emit, args = match.root, match.emit, arguments(match.root)
        axis = args.get("dim", 0)
        if not shape(root) or not (positions := by_count.get(shape(root)[axis])):
            return None
        if is_op(root, SLICE):
            if not is_static(source(root)):
                return None
            start = number(args["start"] or 0)
            rows = _line(emit, positions, start if start is None or start >= 0 else None, number(args["step"]))
            return emit(aten.index_select.default, source(root), axis, rows)
        if is_op(root, aten.arange):
            counts = _line(emit, positions, number(args.get("start", 0)), number(args.get("step", 1)))
        elif (each := uniform_value(source(root))) is not None:
            sizes = [size if other == axis % val(root).ndim else 1 for other, size in enumerate(shape(root))]
            counts = emit.expand(emit.reshape(_line(emit, positions, each, each), sizes), shape(root))
        else:
            flags = source(root)
            require(shape(flags) == shape(positions) and _is_flag(flags), _NO_FLAGS)
            whole = positions is not own  # an encoder sees all of a text at once
            counts = (
                emit(running_count, emit.cast(flags, torch.int64), positions)
                if whole
                else _running_count(emit, flags, positions)
            )
        return emit.cast(counts, val(root).dtype)

    return rewrite(gm, op((aten.arange, SLICE, aten.cumsum), ...), replace)
