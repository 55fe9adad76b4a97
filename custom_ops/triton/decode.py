"""Attention for sequences with one new token, with its norm, rotation and cache append.

A program takes one KV head, with that head's query heads as the rows of its tile. When there are too few of those to
fill the GPU, several programs share a context, and the last to finish combines their results.
"""

import triton
import triton.language as tl

from autodeploy.custom_ops.triton.common import arrive_last, wait_for_inputs
from autodeploy.custom_ops.triton.flash import NO_SCORE, attend, finish, load_heads, slots, to_exponent


@triton.jit(do_not_specialize=["table_width", "num_sharing"], do_not_specialize_on_alignment=["table"])
def decode(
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
    sinks: tl.tensor,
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
    num_sharing: int,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BG: tl.constexpr,
    BT: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The step's own tensors were written before any kernel of the step began.
    pairs = tl.load(counts).to(tl.int32) * L.kv_heads
    pair, split = tl.program_id(0) % tl.maximum(pairs, 1), tl.program_id(0) // tl.maximum(pairs, 1)
    token, head = (pair // L.kv_heads).to(tl.int64), pair % L.kv_heads
    position = tl.load(positions + token).to(tl.int32)
    table += tl.load(rows + token) * table_width
    oldest = tl.maximum(position - L.window + 1, 0) if L.window > 0 else 0
    most = tl.minimum(tl.maximum(num_sharing // tl.maximum(pairs, 1), 1), MAX_SPLITS)
    span = tl.maximum(tl.cdiv(position - oldest, most * BT) * BT, SPLIT_KEYS)
    splits = tl.maximum(tl.cdiv(position - oldest, span), 1)
    own_page = tl.load(table + position // L.page_size)
    wait_for_inputs(PDL)
    if (pairs == 0) | (split >= splits):
        return

    member, one = tl.arange(0, BQ), tl.zeros((1, 1), tl.int32)
    heads, e = head * L.group + tl.minimum(member, L.group - 1), tl.arange(0, L.value_block)[None, :]
    query = load_heads(q + token * q_stride + heads[:, None] * L.key_size, position + one, q_norm, cos, sin, L)
    key = load_heads(k + token * k_stride + head * L.key_size + one, position + one, k_norm, cos, sin, L)
    value = tl.load(v + token * v_stride + head * L.value_size + e, e < L.value_size, 0.0)

    # The first program counts the new token from its registers, and no program reads its slot.
    key_slot, value_slot = slots(keys, values, own_page + one, head, position % L.page_size + one, L)
    tl.store(key_slot, key, (split == 0) & (tl.arange(0, L.key_block)[None, :] < L.key_size))
    tl.store(value_slot, value, (split == 0) & (e < L.value_size))
    top = tl.where(split == 0, to_exponent(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), L), NO_SCORE)
    total = tl.where(split == 0, tl.full((BQ,), 1.0, tl.float32), 0.0)
    result = total[:, None] * value.to(tl.float32)
    start = oldest + split * span
    end = tl.minimum(start + span, position)
    top, total, result = attend(
        query, top, total, result, keys, values, table, head, start, end, position + one, L, BT, True
    )

    out += token * (L.kv_heads * L.group * L.value_size)
    if splits == 1:
        result = finish(top, total, result, sinks, heads)
        tl.store(out + heads[:, None] * L.value_size + e, result, (member < L.group)[:, None] & (e < L.value_size))
    else:
        WIDTH: tl.constexpr = L.value_block + 4  # a head's sums, its top score and its total, on a 16-byte boundary
        partials += pair * most * (BG * WIDTH)
        mine, real = partials + (split * BG + member) * WIDTH, member < BG
        tl.store(mine[:, None] + e, result, real[:, None])
        tl.store(mine + L.value_block, top, real)
        tl.store(mine + L.value_block + 1, total, real)
        if arrive_last(counters + pair, splits):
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
