"""Attention for sequences with one new token, with its norm, rotation and cache append.

A program takes one KV head, with that head's query heads as the rows of its tile. It reads one piece of a context, and
the last to finish among a context's pieces combines the results.
"""

import triton
import triton.language as tl

from autodeploy.custom_ops.triton.common import arrive_last, prefetch, wait_for_inputs
from autodeploy.custom_ops.triton.flash import (
    NO_SCORE,
    attend,
    bias_at,
    finish,
    load_heads,
    slots,
    store_slots,
    to_exponent,
)
from autodeploy.custom_ops.triton.pieces import FIELDS


@triton.jit(do_not_specialize=["table_width", "pieces_are_new"], do_not_specialize_on_alignment=["table"])
def decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    biases: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    table_width: int,
    partials: tl.tensor,
    counters: tl.tensor,
    pieces: tl.tensor,
    pieces_are_new: int,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BG: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if pieces_are_new:  # otherwise they were written before any kernel that may still be running began
        wait_for_inputs(PDL)
    piece, head = tl.program_id(0) // L.kv_heads, tl.program_id(0) % L.kv_heads
    own = pieces + piece * FIELDS
    token, row, position, own_page = tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    start, end, split, splits = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6), tl.load(own + 7)
    if token < 0:
        if tl.program_id(0) == 0:
            wait_for_inputs(PDL)
        return
    table += row.to(tl.int64) * table_width
    if PDL:
        soon = tl.minimum(start + tl.arange(0, BT), position)[:, None]
        soon_keys, soon_values = slots(keys, values, tl.load(table + soon // L.page_size), head, soon, L)
        prefetch(soon_keys, 0, L.key_size, (L.key_block + 63) // 64)
        prefetch(soon_values, 0, L.value_size, (L.value_block + 63) // 64)
    wait_for_inputs(PDL)

    member, one = tl.arange(0, BQ), tl.zeros((1, 1), tl.int32)
    heads, e = head * L.group + tl.minimum(member, L.group - 1), tl.arange(0, L.value_block)[None, :]
    query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, position + one, q_norm, cos, sin, L)
    key = load_heads(k + token * k_stride + head * L.key_size + one, position + one, k_norm, cos, sin, L)
    value = tl.load(v + token * v_stride + head * L.value_size + e, e < L.value_size, 0.0)

    # The first program counts the new token from its registers, and no program reads its slot.
    key_slot, value_slot = slots(keys, values, own_page + one, head, position + one, L)
    key, value = store_slots(key_slot, value_slot, key, value, split + one == 0, L)
    top = tl.where(split == 0, to_exponent(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), L), NO_SCORE)
    if biases is not None:
        top += tl.sum(bias_at(biases, token, heads, heads[:, None] * 0, L), 1)
    total = tl.where(split == 0, tl.full((BQ,), 1.0, tl.float32), 0.0)
    result = total[:, None] * value.to(tl.float32)
    top, total, result = attend(
        query,
        top,
        total,
        result,
        keys,
        values,
        table,
        head,
        start,
        end,
        position + one,
        slopes,
        biases,
        token,
        heads,
        L,
        BT,
        True,
    )
    conclude(top, total, result, out, sinks, partials, counters, token, head, piece, split, splits, L, BQ, BG)


@triton.jit
def conclude(
    top: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    piece: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    """Write a token's result, if this is its only piece or the last to finish."""
    member, e = tl.arange(0, BQ), tl.arange(0, L.value_block)[None, :]
    heads = head * L.group + tl.minimum(member, L.group - 1)
    out += token * (L.kv_heads * L.group * L.value_size)
    if splits == 1:
        result = finish(top, total, result, sinks, heads)
        tl.store(out + heads[:, None] * L.value_size + e, result, (member < L.group)[:, None] & (e < L.value_size))
    else:
        WIDTH: tl.constexpr = L.value_block + 4  # a head's sums, its top score and its total, on a 16-byte boundary
        partials += ((piece - split) * L.kv_heads + head * splits) * (BG * WIDTH)
        mine, real = partials + (split * BG + member) * WIDTH, member < BG
        tl.store(mine[:, None] + e, result, real[:, None])
        tl.store(mine + L.value_block, top, real)
        tl.store(mine + L.value_block + 1, total, real)
        if arrive_last(counters + token * L.kv_heads + head, splits):
            _combine(partials, splits, out, sinks, head, L, BG, WIDTH)


@triton.jit
def _combine(
    partials: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    L: tl.constexpr,
    BG: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    BS: tl.constexpr = 8 if BG * L.value_block <= 512 else 4 if BG * L.value_block <= 1024 else 1
    member, e = tl.arange(0, BG), tl.arange(0, L.value_block)
    top, total = tl.full((BG,), NO_SCORE, tl.float32), tl.zeros((BG,), tl.float32)
    result = tl.full((BG, L.value_block), 0.0, tl.float32)
    for first in range(0, splits, BS):
        split = first + tl.arange(0, BS)[:, None]
        theirs, real = partials + (split * BG + member[None, :]) * WIDTH, split < splits
        tops = tl.load(theirs + L.value_block, real, NO_SCORE, cache_modifier=".cg")
        totals = tl.load(theirs + L.value_block + 1, real, 0.0, cache_modifier=".cg")
        sums = tl.load(theirs[:, :, None] + e[None, None, :], real[:, :, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 0))
        weights, fade = tl.exp2(tops - new_top[None, :]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(totals * weights, 0)
        result = result * fade[:, None] + tl.sum(sums * weights[:, :, None], 0)
    heads = head * L.group + tl.minimum(member, L.group - 1)
    result = finish(top, total, result, sinks, heads)
    stored = (member < L.group)[:, None] & (e < L.value_size)[None, :]
    tl.store(out + heads[:, None] * L.value_size + e[None, :], result, stored)
