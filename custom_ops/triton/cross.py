"""Attention from a decoder to its encoder's paged results. As in `decode`, a single token's keys come in pieces."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import TILE_TOKENS, Step
from autodeploy.custom_ops.triton.attention import SPARE_TILES, decode_blocks, layout_of, options_of, prefill_blocks
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.decode import conclude
from autodeploy.custom_ops.triton.flash import NO_SCORE, Layout, attend, finish, load_heads, slots, store_slots
from autodeploy.custom_ops.triton.fp8 import for_kernel
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2

_PROGRAMS_PER_MULTIPROCESSOR = 32
_MAX_PIECES = 16


@triton.jit
def _attend_all(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
) -> tl.tensor:
    """The first key wipes out the total of 1, which gives padding a result of 0."""
    top, total = tl.full((BQ,), NO_SCORE, tl.float32), tl.full((BQ,), 1.0, tl.float32)
    result, last = tl.full((BQ, L.value_block), 0.0, tl.float32), end + tl.zeros((1, 1), tl.int32)
    return attend(query, top, total, result, keys, values, pages, head, start, end, last, None, None, 0, 0, L, BT, True)


@triton.jit(do_not_specialize=["table_width", "splits"], do_not_specialize_on_alignment=["table"])
def _singles(
    q: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    q_stride: int,
    table_width: int,
    partials: tl.tensor,
    counters: tl.tensor,
    splits: int,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BG: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    piece, head = tl.program_id(0) // L.kv_heads, tl.program_id(0) % L.kv_heads
    token, split = (piece // splits).to(tl.int64), piece % splits
    table += tl.load(rows + token) * table_width
    length, num_singles = tl.load(table), tl.load(counts)
    span = tl.cdiv(length, splits * BT) * BT
    wait_for_inputs(PDL)
    if token >= num_singles:
        return
    heads = head * L.group + tl.minimum(tl.arange(0, BQ), L.group - 1)
    query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, 0, None, None, None, L)
    start, end = split * span, tl.minimum((split + 1) * span, length)
    top, total, result = _attend_all(query, keys, values, table + 1, head, start, end, L, BQ, BT)
    conclude(top, total, result, out, None, partials, counters, token, head, piece, split, splits, L, BQ, BG)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def _tiles(
    q: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    q_stride: int,
    table_width: int,
    tiles: tl.tensor,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Programs share out a tile as in `prefill`."""
    head, first_line = tl.program_id(0) % L.kv_heads, tl.program_id(0) // L.kv_heads * BQ
    num_tiles = tl.load(counts + 1).to(tl.int32)
    wait_for_inputs(PDL)
    for tile in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
        if first_line < count * L.group:
            line, e = first_line + tl.arange(0, BQ), tl.arange(0, L.value_block)[None, :]
            token, heads = first + tl.minimum(line // L.group, count - 1)[:, None], head * L.group + line % L.group
            own = table + tl.load(rows + first) * table_width
            query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, 0, None, None, None, L)
            top, total, result = _attend_all(query, keys, values, own + 1, head, 0, tl.load(own), L, BQ, BT)
            where = (token * (L.kv_heads * L.group) + heads[:, None]) * L.value_size + e
            stored = (line < count * L.group)[:, None] & (e < L.value_size)
            tl.store(out + where, finish(top, total, result, None, heads), stored)


@triton.jit(do_not_specialize_on_alignment=["places"])
def _store(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    k_stride: int,
    v_stride: int,
    L: tl.constexpr,
    BH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, e = tl.program_id(0).to(tl.int64), tl.arange(0, L.value_block)[None, :]
    head = (tl.program_id(1) * BH + tl.arange(0, BH))[:, None]
    real, head = head < L.kv_heads, tl.minimum(head, L.kv_heads - 1)
    wait_for_inputs(PDL)
    place = tl.load(places + token) + tl.zeros((1, 1), tl.int64)
    key = load_heads(k + token * k_stride + head * L.key_size, 0, None, None, None, L)
    value = tl.load(v + token * v_stride + head * L.value_size + e, e < L.value_size, 0.0)
    key_slot, value_slot = slots(keys, values, place // L.page_size, head, place, L)
    store_slots(key_slot, value_slot, key, value, real, L)


def _layout(q: Tensor, k_cache: Tensor, v_cache: Tensor, scale: float, softcap: float | None) -> Layout:
    paging = (k_cache.shape[2], k_cache.stride(0), v_cache.stride(0))
    return layout_of(q, k_cache.transpose(1, 2), v_cache, *paging, 0, False, 0.0, scale, 0, softcap or 0.0)


def store_keys(
    launch: Launcher, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, line: int
) -> None:
    layout = _layout(k, k_cache, v_cache, 1.0, None)
    heads = min(power_of_2(layout.kv_heads), max(1, 2048 // layout.key_block))
    k, v = (as_rows(x.flatten(2)) for x in (k, v))
    tensors = (k, v, *(for_kernel(cache, launch.target) for cache in (k_cache, v_cache)), slots[line])
    launch(_store, (len(k), cdiv(layout.kv_heads, heads)), *tensors, k.stride(0), v.stride(0), L=layout, BH=heads)


def paged_cross_attention(
    launch: Launcher,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    _, rows, single_rows, tiles, counts, page_table = Step(*step)
    layout, target = _layout(q, k_cache, v_cache, scale, softcap), launch.target
    tokens, itemsize = q.shape[1], q.element_size()
    out = (q.new_zeros if len(tiles) else q.new_empty)((*q.shape[:3], layout.value_size))
    q, caches = as_rows(q.flatten(2)), [for_kernel(cache, launch.target) for cache in (k_cache, v_cache)]
    shared = (q, out, *caches, page_table[group], rows, counts, q.stride(0), page_table.shape[2])
    if len(tiles):
        blocks = prefill_blocks(layout, itemsize, target)
        assert blocks is not None
        parts = cdiv(min(tokens, TILE_TOKENS) * layout.group, blocks.queries)
        grid = (layout.kv_heads * parts, min(len(tiles), tokens // TILE_TOKENS + SPARE_TILES))
        launch(_tiles, grid, *shared, tiles, L=layout, **options_of(blocks))

    blocks, whole = decode_blocks(layout, itemsize, target), len(single_rows) * layout.kv_heads
    assert blocks is not None
    splits = min(cdiv(_PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors, whole), _MAX_PIECES)
    members = power_of_2(layout.group)
    partials = q.new_empty(whole * splits * members * (layout.value_block + 4), dtype=torch.float32)
    options = {"L": layout, "BG": members, **options_of(blocks)}
    launch(_singles, (whole * splits,), *shared, partials, launch.counters, splits, **options)
    return out
