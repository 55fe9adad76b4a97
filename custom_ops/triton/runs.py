"""What the recurrent kernels share: a step as runs of one sequence's tokens, and where a sequence's state lies."""

from typing import NamedTuple

import triton
import triton.language as tl

from autodeploy.custom_ops import step

SCRATCH_ROW = tl.constexpr(step.SCRATCH_ROW)
STATE_LINE = tl.constexpr(step.STATE_LINE)
_TILE_TOKENS = tl.constexpr(step.TILE_TOKENS)
MIXED_PROGRAMS = 64
"""For each part of the state, in a step with tiles. Further tiles and singles take another turn."""


class Form(NamedTuple):
    """What is fixed for a recurrence. Kernels take it as one compile-time constant."""

    heads: int
    group: int
    """Heads for each query and key."""
    key_size: int
    key_block: int
    value_size: int
    decay_values: int
    decay_keys: int
    strength_values: int
    """These three are the value or key size, or 1."""
    delta: bool
    unit_eps: float
    """Negative: none."""
    scale: float
    page: int


@triton.jit
def queries_and_keys(
    inputs: tl.tensor, strides: tl.tensor, token: tl.tensor, real: tl.tensor, head: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, F.key_block)[None, :]
    where, real = head // F.group * F.key_size + d, real & (d < F.key_size)
    q = tl.load(inputs[0] + token * strides[0] + where, real, 0.0)
    return q, tl.load(inputs[1] + token * strides[1] + where, real, 0.0)


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`flag & mask` for a scalar flag. Triton's interpreter would make integers of that."""
    return tl.where(flag, mask, False)


@triton.jit
def piece(item: tl.tensor, num_tiles: tl.tensor, tiles: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The first token, end and row of a tile or, after the tiles, a single; and whether its sequence starts there."""
    is_tile = item < num_tiles
    first = tl.where(is_tile, tl.load(tiles + 2 * item, is_tile, 0), item - num_tiles)
    count, row = tl.load(tiles + 2 * item + 1, is_tile, 1), tl.load(rows + first)
    return first, first + count, row, tl.load(rows + first - 1, is_tile & (first > 0), -1) != row


@triton.jit
def end_of_run(first: tl.tensor, end: tl.tensor, row: tl.tensor, rows: tl.tensor, num_tokens: tl.tensor) -> tl.tensor:
    """Where the sequence's tokens end, given one of its pieces. Only a full tile can have another after it."""
    more = end - first == _TILE_TOKENS
    while more:
        token = end + tl.arange(0, _TILE_TOKENS)
        count = tl.sum((tl.load(rows + token, token < num_tokens, -1) == row).to(tl.int32))
        end, more = end + count, count == _TILE_TOKENS
    return end


@triton.jit
def state_at(
    pool: tl.tensor, pages: tl.tensor, lines: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Pointers to (n, 1) lines of `WIDTH` elements, in the state of the sequence whose page table is `pages`."""
    page = tl.load(pages + lines // (PAGE // WIDTH), real, 0).to(tl.int64)
    return pool + (page * (PAGE // WIDTH) + lines % (PAGE // WIDTH)) * WIDTH + tl.arange(0, WIDTH)[None, :]
