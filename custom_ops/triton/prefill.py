"""Attention for runs of new tokens: one kernel appends their keys and values, and another attends, tile by tile."""

import triton
import triton.language as tl

from autodeploy.custom_ops.step import SCRATCH_ROW
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.flash import NO_SCORE, attend, finish, first_key, load_heads, slots, store_slots

_SCRATCH_ROW = tl.constexpr(SCRATCH_ROW)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def append(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    table_width: int,
    queries: tl.tensor,
    L: tl.constexpr,
    BH: tl.constexpr,
    SINGLES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For a `Delegate`, it also writes the finished `queries`, and may take the `SINGLES` too."""
    token, e = tl.program_id(0).to(tl.int64), tl.arange(0, L.value_block)[None, :]
    head = (tl.program_id(1) * BH + tl.arange(0, BH))[:, None]
    real, head = head < L.kv_heads, tl.minimum(head, L.kv_heads - 1)
    is_single, row = token < tl.load(counts), tl.load(rows + token)
    position = tl.load(positions + token).to(tl.int32) + tl.zeros((1, 1), tl.int32)
    page = tl.load(table + row * table_width + position // L.page_size)
    wait_for_inputs(PDL)
    if not SINGLES:  # noqa: SIM102 (one is known when compiling)
        if is_single:
            return
    if row == _SCRATCH_ROW:  # padding, which no tile covers
        first = out + (token * L.kv_heads + head) * (L.group * L.value_size) + e
        for member in range(L.group):
            tl.store(first + member * L.value_size, 0.0, real & (e < L.value_size))
        if not SINGLES:
            return
    key = load_heads(k + token * k_stride + head * L.key_size, position, k_norm, cos, sin, L)
    value = tl.load(v + token * v_stride + head * L.value_size + e, e < L.value_size, 0.0)
    key_slot, value_slot = slots(keys, values, page, head, position, L)
    store_slots(key_slot, value_slot, key, value, real, L)
    if queries is not None:
        d, line = tl.arange(0, L.key_block)[None, :], queries + token * (L.kv_heads * L.group * L.key_size)
        for index in range(L.group):
            start = (head * L.group + index) * L.key_size
            query = load_heads(q + token * q_stride + start, position, q_norm, cos, sin, L)
            tl.store(line + start + d, query, real & (d < L.key_size))


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def prefill(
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
    L: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile's (token, query head) pairs for one KV head are the rows of a matrix, of which a program takes `BQ`."""
    head = tl.program_id(0) % L.kv_heads
    first_line = (tl.num_programs(0) - 1 - tl.program_id(0)) // L.kv_heads * BQ  # the latest tokens first
    num_tiles = tl.load(counts + 1).to(tl.int32)
    wait_for_inputs(PDL)
    for tile in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
        if first_line < count * L.group:
            line = first_line + tl.arange(0, BQ)
            offset, heads = tl.minimum(line // L.group, count - 1)[:, None], head * L.group + line % L.group
            base, pages = tl.load(positions + first).to(tl.int32), table + tl.load(rows + first) * table_width
            token, latest = first + offset, base + offset
            query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, latest, q_norm, cos, sin, L)

            earliest = base + first_line // L.group
            end = base + tl.minimum((first_line + BQ - 1) // L.group + 1, count)
            top, total = tl.full((BQ,), NO_SCORE, tl.float32), tl.zeros((BQ,), tl.float32)
            result = tl.full((BQ, L.value_block), 0.0, tl.float32)
            if L.window > 0:
                edge = first_key(earliest, L.window, L.chunked)
            else:
                edge = (earliest + 1) // BT * BT
                top, total, result = attend(
                    query,
                    top,
                    total,
                    result,
                    keys,
                    values,
                    pages,
                    head,
                    0,
                    edge,
                    latest,
                    slopes,
                    biases,
                    token,
                    heads,
                    L,
                    BT,
                    False,
                )
            top, total, result = attend(
                query,
                top,
                total,
                result,
                keys,
                values,
                pages,
                head,
                edge,
                end,
                latest,
                slopes,
                biases,
                token,
                heads,
                L,
                BT,
                True,
            )

            e = tl.arange(0, L.value_block)[None, :]
            where = (token * (L.kv_heads * L.group) + heads[:, None]) * L.value_size + e
            stored = (line < count * L.group)[:, None] & (e < L.value_size)
            tl.store(out + where, finish(top, total, result, sinks, heads), stored)
