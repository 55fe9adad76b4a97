"""Runs of tokens on the tensor cores, for recurrences with one decay and one strength for each head and token.

One kernel works out, for all chunks at once, how the tokens of each act on one another. That leaves a few products for
each chunk to the other kernel, which carries the state along the run.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import TILE_TOKENS
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, cdiv
from autodeploy.custom_ops.triton.runs import (
    MIXED_PROGRAMS,
    STATE_LINE,
    Form,
    end_of_run,
    only_if,
    piece,
    queries_and_keys,
    state_at,
)


class Blocks(NamedTuple):
    """No product may have 64 rows or more: on Hopper, Triton 3.6 then reads outside its shared memory."""

    tokens: int
    values: int
    warps: int
    stages: int


BLOCKS = Blocks(32, 32, 2, 2)
"""For bfloat16."""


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
def _inverse_length(x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + F.unit_eps) if F.unit_eps >= 0 else tl.full((x.shape[0],), 1.0, tl.float32)


@triton.jit
def _within_chunks(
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
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    F: tl.constexpr,
    BT: tl.constexpr,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each token and head: a line of `scores`, one of `inverses`, and the four `factors` that `_carry` reads."""
    head, i, num_tiles = tl.program_id(0) % F.heads, tl.arange(0, BT), tl.load(counts + 1).to(tl.int32)
    offset = tl.program_id(0) // F.heads * BT
    operand: tl.constexpr = scores.dtype.element_ty
    wait_for_inputs(PDL)
    for tile in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        count = tl.load(tiles + 2 * tile + 1) - offset
        if count > 0:
            token, real = tl.load(tiles + 2 * tile) + offset + i, i < count
            query, key = queries_and_keys((q, k), (q_stride, k_stride), token[:, None], real[:, None], head, F)
            q_norm, k_norm = _inverse_length(query, F) * F.scale, _inverse_length(key, F)
            gain = tl.load(strength + token * strength_stride + head, real, 0.0).to(tl.float32)
            fade = tl.load(decay + token * decay_stride + head, real, 0.0).to(tl.float32)
            fade = tl.where(fade < -64, -64.0, fade)  # as good as zero, and differences of the sums stay exact
            since, whole, line = tl.cumsum(fade, 0), tl.sum(fade, 0), token * F.heads + head
            between = tl.exp(tl.where(i[:, None] >= i[None, :], since[:, None] - since[None, :], -float("inf")))
            between, writes, where = between * k_norm[None, :], tl.exp(whole - since) * k_norm, line[:, None] * BT + i
            if F.delta:
                overlap = tl.dot(key, tl.trans(key), input_precision=P) * between * (gain * k_norm)[:, None]
                inverse = _invert(tl.where(i[:, None] > i[None, :], overlap, 0.0), BT, P) * gain[None, :]
                tl.store(inverses + where, inverse.to(operand), real[:, None])
                tl.store(factors + 4 * line + 3, tl.exp(since) * k_norm, real)
            else:
                between, writes = between * gain[None, :], writes * gain
            mixed = tl.dot(query, tl.trans(key), input_precision=P) * between * q_norm[:, None]
            tl.store(scores + where, mixed.to(operand), real[:, None])
            tl.store(factors + 4 * line, tl.exp(whole), real)
            tl.store(factors + 4 * line + 1, writes, real)
            tl.store(factors + 4 * line + 2, tl.exp(since) * q_norm, real)


@triton.jit(do_not_specialize=["num_tokens", "table_width", "first_line"], do_not_specialize_on_alignment=["table"])
def _carry(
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
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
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
    BT: tl.constexpr,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Values are rows and tokens are columns, so that each product's left operand stays in registers."""
    PARTS: tl.constexpr = (F.value_size + BV - 1) // BV
    head, i = tl.program_id(0) // PARTS, tl.arange(0, BT)
    e = tl.program_id(0) % PARTS * BV + tl.arange(0, BV)[:, None]
    lines, inside = first_line * (STATE_LINE // F.key_block) + head * F.value_size + e, e < F.value_size
    num_tiles = tl.load(counts + 1).to(tl.int32)
    operand: tl.constexpr = scores.dtype.element_ty
    wait_for_inputs(PDL)
    for tile in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        first, end, row, starts = piece(tile, num_tiles, tiles, rows)
        if starts:
            kept = state_at(pool, table + row * table_width, lines, inside, F.key_block, F.page)
            state = tl.load(kept, only_if(tl.load(positions + first) > 0, inside), 0.0)
            end = end_of_run(first, end, row, rows, num_tokens)
            for start in range(first, end, BT):
                token, before = start + i, state.to(operand)
                line, real = token * F.heads + head, token < end
                query, key = queries_and_keys((q, k), (q_stride, k_stride), token[:, None], real[:, None], head, F)
                query, key, square = query.to(operand), key.to(operand), line[:, None] * BT + i[None, :]
                where, stored = head * F.value_size + e, inside & real[None, :]
                change = tl.load(v + token[None, :] * v_stride + where, stored, 0.0).to(tl.float32)
                if F.delta:
                    recalled = tl.dot(before, tl.trans(key), input_precision=P)
                    change -= tl.load(factors + 4 * line + 3, real, 0.0)[None, :] * recalled
                    inverse = tl.load(inverses + square, real[:, None], 0.0)
                    change = tl.dot(change.to(operand), tl.trans(inverse), input_precision=P)
                result = tl.dot(before, tl.trans(query), input_precision=P)
                result *= tl.load(factors + 4 * line + 2, real, 0.0)[None, :]
                mixed = tl.load(scores + square, real[:, None], 0.0)
                result = tl.dot(change.to(operand), tl.trans(mixed), result, input_precision=P)
                tl.store(out + token[None, :] * (F.heads * F.value_size) + where, result, stored)
                change *= tl.load(factors + 4 * line + 1, real, 0.0)[None, :]
                state *= tl.load(factors + 4 * (start * F.heads + head))
                state = tl.dot(change.to(operand), key, state, input_precision=P)
            tl.store(state_at(pool, table + row * table_width, lines, inside, F.key_block, F.page), state, inside)


def suits_chunks(form: Form) -> bool:
    scalars = form.decay_values == form.decay_keys == form.strength_values == 1
    return scalars and 16 <= form.key_block <= 256


def by_chunk(
    launch: Launcher, form: Form, inputs: tuple[Any, ...], shared: tuple[Any, ...], tiles: Tensor, counts: Tensor
) -> None:
    """`inputs` and `shared` are the arguments of `_carry` before and after its three scratch tensors."""
    v, narrow = inputs[2], inputs[2].dtype == torch.bfloat16  # a state may be out of float16's range
    chunk, width, warps, stages = BLOCKS if narrow else Blocks(16, 16, 4, 1)
    scores = v.new_empty((len(v), form.heads, chunk), dtype=v.dtype if narrow else torch.float32)
    factors = v.new_empty((len(v), form.heads, 4), dtype=torch.float32)
    scratch, items = (
        (scores, torch.empty_like(scores) if form.delta else None, factors),
        min(len(tiles), MIXED_PROGRAMS),
    )
    options = {"F": form, "BT": chunk, "P": "ieee" if v.dtype == torch.float32 else "tf32"}
    grid = (form.heads * cdiv(min(len(v), TILE_TOKENS), chunk), items)
    launch(_within_chunks, grid, *inputs, *scratch, tiles, counts, num_warps=4, num_stages=1, **options)
    grid = (form.heads * cdiv(form.value_size, width), items)
    launch(_carry, grid, *inputs, *scratch, *shared, BV=width, num_warps=warps, num_stages=stages, **options)
