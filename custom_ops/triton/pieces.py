"""Cuts the contexts of single tokens into pieces, once for all layers of a step that are alike."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import Step
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.flash import first_key
from autodeploy.custom_ops.triton.launcher import Launcher, cdiv

MAX_CUT_SEQUENCES = tl.constexpr(256)
FIELDS = tl.constexpr(8)
"""Of a piece: its token (-1: none), that token's row, position and page, its first and last key (exclusive), its index
among the token's pieces, and their number."""
_MAX_PIECES = tl.constexpr(64)
_EXTRA_PIECES = 4  # on average, for each sequence
_ONE_WAVE_KEYS = tl.constexpr(320)  # up to this, the wanted pieces all run at once
_LEAST_KEYS, _MOST_KEYS = tl.constexpr(192), tl.constexpr(1024)  # otherwise
_BLOCK = tl.constexpr(16)


class Cut(NamedTuple):
    """What the pieces depend on, besides the step."""

    group: int
    page_size: int
    window: int
    chunked: bool
    block_keys: int
    wanted: int
    """The pieces that fill the GPU."""
    depth: int = 2
    """It can hold this many times as many at once."""


@triton.jit
def _visible(positions: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """How many cached keys a new token sees."""
    return positions - first_key(positions, WINDOW, CHUNKED)


@triton.jit(do_not_specialize=["table_width", "room", "wanted"], do_not_specialize_on_alignment=["table"])
def _cut(
    pieces: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    table_width: int,
    room: int,
    wanted: int,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BT: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index, count = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), tl.load(counts).to(tl.int32)
    token, split, splits = index, tl.zeros_like(index), tl.zeros_like(index) + 1
    if count <= MAX_CUT_SEQUENCES:
        each = tl.arange(0, MAX_CUT_SEQUENCES)
        lengths = _visible(tl.load(positions + each, each < count, 0), WINDOW, CHUNKED)
        total = tl.sum(lengths)
        # Long pieces cost less to start and to combine, but would run alone at the end: the last ones are short.
        later = total - tl.cumsum(lengths, 0) + lengths // 2
        size = tl.minimum(tl.maximum(later // (DEPTH * wanted), _LEAST_KEYS), _MOST_KEYS)
        size = tl.where(total // wanted <= _ONE_WAVE_KEYS, total // wanted, size)
        size = tl.cdiv(tl.maximum(size, total // (room - count) + 1), BT) * BT
        shares = tl.minimum(tl.maximum((lengths + size // 2) // size, 1), _MAX_PIECES).to(tl.int32)[None, :]
        earlier = tl.cumsum(shares, 1) <= index[:, None]
        token, split = tl.sum(earlier.to(tl.int32), 1), index - tl.sum(tl.where(earlier, shares, 0), 1)
        splits = tl.maximum(tl.sum(tl.where(each[None, :] == token[:, None], shares, 0), 1), 1)
    real = token < count
    position, row = tl.load(positions + token, real, 0).to(tl.int32), tl.load(rows + token, real, 0)
    page = tl.load(table + row * table_width + position // PAGE)
    span = tl.cdiv(_visible(position, WINDOW, CHUNKED), splits * BT) * BT
    start = position - _visible(position, WINDOW, CHUNKED) + split * span
    fields = (tl.where(real, token, -1), row, position, page, start, tl.minimum(start + span, position), split, splits)
    wait_for_inputs(PDL)
    for field in tl.static_range(FIELDS):
        tl.store(pieces + index * FIELDS + field, fields[field], index < room)


def cut_contexts(launch: Launcher, step: Step, cut: Cut) -> Tensor:
    """(room, FIELDS) int32. With many sequences, each is one piece."""
    singles, table = len(step.single_rows), step.page_table[cut.group]
    few = min(singles, MAX_CUT_SEQUENCES.value)
    room = max(few + min(max(cut.wanted, _EXTRA_PIECES * few), few * _MAX_PIECES.value), singles)
    pieces = table.new_empty((room, FIELDS.value), dtype=torch.int32)
    tensors = (pieces, table, step.positions, step.rows, step.counts)
    sizes = {"PAGE": cut.page_size, "WINDOW": cut.window, "CHUNKED": cut.chunked, "BT": cut.block_keys}
    launch(_cut, (cdiv(room, _BLOCK.value),), *tensors, table.shape[1], room, cut.wanted, DEPTH=cut.depth, **sizes)
    return pieces
