"""Linear recurrences over a flat batch. A program keeps some lines of one head's state in registers for a whole run.

Single tokens take one pass over the state. Longer runs go token by token, unless they suit `by_chunk`.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops import step as layout
from autodeploy.custom_ops.triton.chunks import by_chunk, suits_chunks
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2
from autodeploy.custom_ops.triton.runs import (
    MIXED_PROGRAMS,
    SCRATCH_ROW,
    STATE_LINE,
    Form,
    end_of_run,
    only_if,
    piece,
    queries_and_keys,
    state_at,
)


@triton.jit
def _unit(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    if F.unit_eps >= 0:
        x *= tl.rsqrt(tl.sum(x * x, 1) + F.unit_eps)[:, None]
    return x


@triton.jit
def _load_token(
    inputs: tl.tensor, strides: tl.tensor, token: tl.tensor, head: tl.tensor, e: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Everything broadcasts against the state, whose value indices are `e`."""
    q, k = queries_and_keys(inputs, strides, token, True, head, F)
    d, e = tl.minimum(tl.arange(0, F.key_block), F.key_size - 1)[None, :], tl.minimum(e, F.value_size - 1)
    decay = inputs[3] + token * strides[3] + head * (F.decay_values * F.decay_keys)
    strength = inputs[4] + token * strides[4] + head * F.strength_values
    if F.decay_values > 1:
        decay += e * F.decay_keys
    if F.decay_keys > 1:
        decay += d
    if F.strength_values > 1:
        strength += e
    return q, k, tl.load(inputs[2] + token * strides[2] + head * F.value_size + e), tl.load(decay), tl.load(strength)


@triton.jit
def _by_token(
    state: tl.tensor,
    inputs: tl.tensor,
    strides: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    e: tl.tensor,
    F: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tensor:
    """Each token's inputs are read `AHEAD`, during the token before, unless there is only one."""
    d, e = tl.arange(0, F.key_block)[None, :], e[:, None]
    rate = 1.0
    if rates is not None:
        where = (head * F.value_size + e) * F.key_size + d
        rate = tl.load(rates + where, (e < F.value_size) & (d < F.key_size), 0.0).to(tl.float32)
    q, k, v, decay, strength = _load_token(inputs, strides, first, head, e, F)
    for token in range(first, end):
        query, key, change = _unit(q, F), _unit(k, F), v.to(tl.float32)
        fade, gain = tl.exp(decay.to(tl.float32) * rate), strength.to(tl.float32)
        if AHEAD:
            q, k, v, decay, strength = _load_token(inputs, strides, tl.minimum(token + 1, end - 1), head, e, F)
        state *= fade
        if F.delta:
            change -= tl.sum(state * key, 1)[:, None]
        state += change * gain * key
        result = tl.sum(state * query, 1)[:, None] * F.scale
        tl.store(out + (token * F.heads + head) * F.value_size + e, result, e < F.value_size)
    return state


@triton.jit(do_not_specialize=["num_tokens", "table_width", "first_line"], do_not_specialize_on_alignment=["table"])
def _recurrence(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    decay_stride: int,
    strength_stride: int,
    rates: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    table_width: int,
    first_line: int,
    F: tl.constexpr,
    BV: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes either the `TILES` or the singles."""
    inputs, strides = (q, k, v, decay, strength), (q_stride, k_stride, v_stride, decay_stride, strength_stride)
    PARTS: tl.constexpr = (F.value_size + BV - 1) // BV
    head, e = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BV + tl.arange(0, BV)
    lines, real = first_line * (STATE_LINE // F.key_block) + head * F.value_size + e[:, None], e[:, None] < F.value_size
    num_items = tl.load(counts + (1 if TILES else 0)).to(tl.int32)
    wait_for_inputs(PDL)
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        first, end, row, starts = piece(item, num_items if TILES else 0, tiles, rows)
        if row == SCRATCH_ROW:
            tl.store(out + (first * F.heads + head) * F.value_size + e, 0.0, e < F.value_size)
        elif starts:
            kept = state_at(pool, table + row * table_width, lines, real, F.key_block, F.page)
            state = tl.load(kept, only_if(tl.load(positions + first) > 0, real), 0.0)
            end = end_of_run(first, end, row, rows, num_tokens) if TILES else first + 1
            state = _by_token(state, inputs, strides, rates, out, first, end, head, e, F, TILES)
            tl.store(kept, state, real)


def cached_recurrence(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    rates: Tensor | None,
    delta: bool,
    unit_eps: float | None,
    scale: float,
    pool: Tensor,
    step: Sequence[Tensor],
    offset: int,
) -> Tensor:
    positions, rows, single_rows, tiles, counts, page_table = layout.Step(*step)
    (_, tokens, heads, value_size), key_block, mixed = v.shape, power_of_2(k.shape[3]), len(tiles) > 0
    spans = (decay.shape[3], decay.shape[4], strength.shape[3])
    options: Any = (delta, -1.0 if unit_eps is None else unit_eps, scale, pool.shape[1])
    form = Form(heads, heads // k.shape[2], k.shape[3], key_block, value_size, *spans, *options)
    out = v.new_zeros(v.shape) if mixed else v.new_empty(v.shape)  # no tile covers the padding
    inputs = [as_rows(x.flatten(2)) for x in (q, k, v, decay, strength)]
    strides, place = tuple(x.stride(0) for x in inputs), (tokens, page_table.shape[2], offset // layout.STATE_LINE)
    shared = (out, pool, page_table[-1], positions, rows, tiles if mixed else rows, counts, *place)
    lines = min(power_of_2(value_size), 32, 1024 // key_block)  # for one warp, whose sums need no barrier

    def by_token(items: int, takes_tiles: bool) -> None:
        grid, gains = (heads * cdiv(value_size, lines), items), None if rates is None else rates.contiguous()
        blocks = {"BV": lines, "TILES": takes_tiles, "num_warps": 1, "num_stages": 1}
        launch(_recurrence, grid, *inputs, *strides, gains, *shared, F=form, **blocks)

    if mixed and rates is None and suits_chunks(form):
        by_chunk(launch, form, (*inputs, *strides), shared, tiles, counts)
    elif mixed:
        by_token(min(len(tiles), MIXED_PROGRAMS), True)
    by_token(min(len(single_rows), MIXED_PROGRAMS) if mixed else tokens, False)
    return out
