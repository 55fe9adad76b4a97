"""Attention for the runs of a step with few tokens, such as drafts or the end of a cached prompt.

Their tiles alone would leave most of the GPU idle, so each context is cut into pieces, and the last piece to finish
combines the results. The keys and values are in the cache already.
"""

import triton
import triton.language as tl

from autodeploy.custom_ops.triton.common import arrive_last, wait_for_inputs
from autodeploy.custom_ops.triton.flash import NO_SCORE, attend, finish, first_key, load_heads

MAX_TOKENS = tl.constexpr(128)
"""Of a step. It has no more tiles than tokens."""


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def short_runs(
    q: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    biases: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    q_stride: int,
    table_width: int,
    partials: tl.tensor,
    counters: tl.tensor,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
    MAX_PIECES: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As in `prefill`, a block is `BQ` of a tile's (token, query head) pairs. Blocks share the grid's axis 1."""
    head, each = tl.program_id(0), tl.arange(0, MAX_TOKENS)
    lengths = tl.load(tiles + 2 * each + 1, each < tl.load(counts + 1), 0).to(tl.int32)
    shares = tl.cdiv(lengths * L.group, BQ)
    ends, blocks = tl.cumsum(shares, 0), tl.sum(shares)
    room = tl.minimum(tl.maximum(tl.num_programs(1) // tl.maximum(blocks, 1), 1), MAX_PIECES)
    wait_for_inputs(PDL)
    for work in range(tl.program_id(1), blocks * room, tl.num_programs(1)):
        block, piece = work // room, work % room
        tile = tl.sum((ends <= block).to(tl.int32))
        first_line = (block - tl.sum(tl.where(ends <= block, shares, 0))) * BQ
        first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
        base, pages = tl.load(positions + first).to(tl.int32), table + tl.load(rows + first) * table_width
        start = first_key(base + first_line // L.group, L.window, L.chunked)
        end = base + tl.minimum((first_line + BQ - 1) // L.group + 1, count)
        span = tl.cdiv(tl.maximum(tl.cdiv(end - start, room), LEAST_KEYS), BT) * BT
        pieces = tl.cdiv(end - start, span)
        if piece < pieces:
            line = first_line + tl.arange(0, BQ)
            offset, heads = tl.minimum(line // L.group, count - 1)[:, None], head * L.group + line % L.group
            token, latest = first + offset, base + offset
            query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, latest, q_norm, cos, sin, L)
            top, total, result = attend(
                query,
                tl.full((BQ,), NO_SCORE, tl.float32),
                tl.zeros((BQ,), tl.float32),
                tl.full((BQ, L.value_block), 0.0, tl.float32),
                keys,
                values,
                pages,
                head,
                start + piece * span,
                tl.minimum(start + (piece + 1) * span, end),
                latest,
                slopes,
                biases,
                token,
                heads,
                L,
                BT,
                True,
            )

            e, real = tl.arange(0, L.value_block)[None, :], line < count * L.group
            where = out + (token * (L.kv_heads * L.group) + heads[:, None]) * L.value_size + e
            stored = real[:, None] & (e < L.value_size)
            if pieces == 1:
                tl.store(where, finish(top, total, result, sinks, heads), stored)
            else:
                WIDTH: tl.constexpr = L.value_block + 4  # a line's sums, its top score and its total
                shared = partials + ((block * L.kv_heads + head) * room * BQ + tl.arange(0, BQ)) * WIDTH
                mine = shared + piece * (BQ * WIDTH)
                tl.store(mine[:, None] + e, result, real[:, None])
                tl.store(mine + L.value_block, top, real)
                tl.store(mine + L.value_block + 1, total, real)
                if arrive_last(counters + block * L.kv_heads + head, pieces):
                    tl.store(where, _combine(shared, pieces, real, sinks, heads, L, BQ, MAX_PIECES, WIDTH), stored)


@triton.jit
def _combine(
    shared: tl.tensor,
    pieces: tl.tensor,
    real: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    L: tl.constexpr,
    BQ: tl.constexpr,
    MAX_PIECES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The top score comes first, so that no piece's loads wait for another's."""
    piece, e = tl.arange(0, MAX_PIECES)[:, None], tl.arange(0, L.value_block)[None, :]
    scores, present = shared[None, :] + piece * (BQ * WIDTH) + L.value_block, (piece < pieces) & real[None, :]
    tops = tl.load(scores, present, NO_SCORE, cache_modifier=".cg")
    top = tl.where(real, tl.max(tops, 0), 0.0)
    total = tl.sum(tl.load(scores + 1, present, 0.0, cache_modifier=".cg") * tl.exp2(tops - top[None, :]), 0)
    result = tl.full((BQ, L.value_block), 0.0, tl.float32)
    for first in range(0, pieces, 4):
        for offset in tl.static_range(4):
            theirs = shared[:, None] + (first + offset) * (BQ * WIDTH)
            there = tl.where(real, pieces, 0)[:, None] > first + offset
            weight = tl.exp2(tl.load(theirs + L.value_block, there, NO_SCORE, cache_modifier=".cg") - top[:, None])
            result += tl.load(theirs + e, there, 0.0, cache_modifier=".cg") * weight
    return finish(top, tl.where(real, total, 1.0), result, sinks, heads)
