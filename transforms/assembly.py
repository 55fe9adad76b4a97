"""Turns a tensor that is filled slice by slice, as in `out[..., :n] = a; out[..., n:] = b`, into a concatenation."""

from typing import Any

from torch.fx import Node

from autodeploy.transforms.graph import SLICE, Builder, arguments, aten, is_op, shape, source, val


def _written_axis(node: Any) -> int | None:
    """The axis along which `node` writes a slice with fixed bounds."""
    if not is_op(node, aten.slice_scatter):
        return None
    _, _, axis, *bounds = arguments(node).values()
    fixed = isinstance(shape(node)[axis], int) and not any(isinstance(bound, Node) for bound in bounds)
    return axis % val(node).ndim if fixed else None


def _written_value(write: Node, emit: Builder) -> Node:
    piece = arguments(write)["src"]
    value = arguments(piece)["src"] if is_op(piece, aten.copy) else piece
    return emit.expand(emit.cast(value, val(write).dtype), shape(piece))


def join_writes(node: Node, emit: Builder) -> Node | None:
    """The last of a run of writes to separate slices, as one `cat`; or as a `stack`, if the slices interleave."""
    axis = _written_axis(node)
    if axis is None or any(_written_axis(user) == axis and source(user) is node for user in node.users):
        return None
    size, base, writes = shape(node)[axis], node, []
    while _written_axis(base) == axis:
        writes.append((range(size)[slice(*list(arguments(base).values())[3:])], base))
        base = source(base)
    writes.sort(key=lambda write: write[0].start)
    spans = [span for span, _ in writes]

    if len(spans) > 1 and size % len(spans) == 0 and spans == [range(i, size, len(spans)) for i in range(len(spans))]:
        stacked = emit(aten.stack.default, [_written_value(write, emit) for _, write in writes], axis + 1)
        return emit.reshape(stacked, shape(node))
    ends = [0, *(span.stop for span in spans)]
    if any(span.step != 1 or not span or span.start < end for span, end in zip(spans, ends, strict=False)):
        return None
    pieces = []
    for (span, write), end in zip(writes, ends, strict=False):
        pieces += [emit(SLICE, base, axis, end, span.start, 1)] if end < span.start else []
        pieces.append(_written_value(write, emit))
    pieces += [emit(SLICE, base, axis, ends[-1], size, 1)] if ends[-1] < size else []
    return emit(aten.cat.default, pieces, axis)
