"""Linear recurrences over a flat batch. A program keeps some lines of one head's state in registers for a whole run.

Single tokens take one pass over the state. Longer runs go in chunks on the tensor cores where a head has one decay
and one strength for each token, as in Mamba 2 and the gated delta rule; otherwise token by token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops import step as layout
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2
from autodeploy.custom_ops.triton.runs import MIXED_PROGRAMS, SCRATCH_ROW, STATE_LINE, end_of_run, piece, state_at

_MAX_CHUNKED_KEY = 256


class Form(NamedTuple):
    """What is fixed for a layer. Kernels take it as one compile-time constant."""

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
def _queries_and_keys(
    inputs: tl.tensor, strides: tl.tensor, token: tl.tensor, real: tl.tensor, head: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, F.key_block)[None, :]
    where, real = head // F.group * F.key_size + d, real & (d < F.key_size)
    q = tl.load(inputs[0] + token * strides[0] + where, real, 0.0)
    return q, tl.load(inputs[1] + token * strides[1] + where, real, 0.0)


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
    q, k = _queries_and_keys(inputs, strides, token, True, head, F)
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


@triton.jit
def _invert(lower: tl.tensor, BT: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of one plus a strictly lower triangle, from that of diagonal blocks that double in size."""
    i, j = tl.arange(0, BT)[:, None], tl.arange(0, BT)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (2 << level) <= BT:
            corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _by_chunk(
    state: tl.tensor,
    inputs: tl.tensor,
    strides: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    e: tl.tensor,
    F: tl.constexpr,
    BT: tl.constexpr,
) -> tl.tensor:
    P: tl.constexpr = "ieee" if out.dtype.element_ty == tl.float32 else "tf32"
    i, e = tl.arange(0, BT), e[None, :]
    for start in range(first, end, BT):
        token, real = start + i, start + i < end
        q, k = _queries_and_keys(inputs, strides, token[:, None], real[:, None], head, F)
        q, k, stored = _unit(q, F), _unit(k, F), real[:, None] & (e < F.value_size)
        change = tl.load(inputs[2] + token[:, None] * strides[2] + head * F.value_size + e, stored, 0.0).to(tl.float32)
        gain = tl.load(inputs[4] + token * strides[4] + head, real, 0.0).to(tl.float32)[:, None]
        decay = tl.load(inputs[3] + token * strides[3] + head, real, 0.0).to(tl.float32)
        decay = tl.where(decay < -64, -64.0, decay)  # as good as zero, and differences of the sums stay exact
        since, whole = tl.cumsum(decay, 0), tl.sum(decay, 0)
        between = tl.exp(tl.where(i[:, None] >= i[None, :], since[:, None] - since[None, :], -float("inf")))
        if F.delta:
            change -= tl.exp(since)[:, None] * tl.dot(k, tl.trans(state), input_precision=P)
            overlap = tl.where(i[:, None] > i[None, :], gain * between * tl.dot(k, tl.trans(k), input_precision=P), 0.0)
            change = tl.dot(_invert(overlap, BT, P), change * gain, input_precision=P)
        else:
            change *= gain
        result = tl.exp(since)[:, None] * tl.dot(q, tl.trans(state), input_precision=P)
        result = tl.dot(between * tl.dot(q, tl.trans(k), input_precision=P), change, result, input_precision=P)
        tl.store(out + (token[:, None] * F.heads + head) * F.value_size + e, result * F.scale, stored)
        change *= tl.exp(whole - since)[:, None]
        state = tl.dot(tl.trans(change), k, state * tl.exp(whole), input_precision=P)
    return state


@triton.jit(do_not_specialize=["num_tokens", "table_width", "first_line"], do_not_specialize_on_alignment=["table"])
def _recurrence(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    decay_stride: int,
    strength_stride: int,
    num_tokens: int,
    table_width: int,
    first_line: int,
    F: tl.constexpr,
    BV: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes the singles if `BT` is 0, and else the tiles, `BT` tokens at a time."""
    inputs, strides = (q, k, v, decay, strength), (q_stride, k_stride, v_stride, decay_stride, strength_stride)
    PARTS: tl.constexpr = (F.value_size + BV - 1) // BV
    head, e = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BV + tl.arange(0, BV)
    lines, real = first_line * (STATE_LINE // F.key_block) + head * F.value_size + e[:, None], e[:, None] < F.value_size
    num_items = tl.load(counts + (1 if BT > 0 else 0)).to(tl.int32)
    wait_for_inputs(PDL)
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        first, end, row, starts = piece(item, num_items if BT > 0 else 0, tiles, rows)
        if row == SCRATCH_ROW:
            tl.store(out + (first * F.heads + head) * F.value_size + e, 0.0, e < F.value_size)
        elif starts:
            kept = state_at(pool, table + row * table_width, lines, real, F.key_block, F.page)
            state = tl.load(kept, real & (tl.load(positions + first) > 0), 0.0)
            end = end_of_run(first, end, row, rows, num_tokens) if BT > 0 else first + 1
            if BT > 1:
                state = _by_chunk(state, inputs, strides, out, first, end, head, e, F, BT)
            else:
                state = _by_token(state, inputs, strides, rates, out, first, end, head, e, F, BT == 1)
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
    tensors = (*inputs, None if rates is None else rates.contiguous(), out, pool, page_table[-1], positions, rows)
    numbers = (*(x.stride(0) for x in inputs), tokens, page_table.shape[2], offset // layout.STATE_LINE)

    def run(items: int, lines: int, chunk: int, warps: int) -> None:
        grid, blocks = (heads * cdiv(value_size, lines), items), {"BV": lines, "BT": chunk, "num_warps": warps}
        launch(_recurrence, grid, *tensors, tiles if mixed else rows, counts, *numbers, F=form, num_stages=1, **blocks)

    lines = min(power_of_2(value_size), 32, 1024 // key_block)  # for one warp, whose sums need no barrier
    if mixed and rates is None and spans == (1, 1, 1) and 16 <= key_block <= _MAX_CHUNKED_KEY:
        narrow = key_block <= 128 and v.element_size() < 4
        run(min(len(tiles), MIXED_PROGRAMS), 32 if narrow else 16, 32 if narrow else 16, 4)
    elif mixed:
        run(min(len(tiles), MIXED_PROGRAMS), lines, 1, 1)
    run(min(len(single_rows), MIXED_PROGRAMS) if mixed else tokens, lines, 0, 1)
    return out
