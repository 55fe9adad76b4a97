"""Chooses each token's keys. A program scores one token's whole context, and finds the threshold by bisection."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import Step
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, power_of_2

MAX_HEADS, MAX_SIZE = 64, 128
_SPAN = tl.constexpr(2048)  # of the scores that are compared at one time


class Paging(NamedTuple):
    page_stride: int
    page_size: int
    key_size: int


@triton.jit
def _slots(cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return (
        cache
        + tl.load(pages + positions // P.page_size).to(tl.int64) * P.page_stride
        + positions % P.page_size * P.key_size
    )


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def _append(
    k: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    table_width: int,
    k_stride: int,
    P: tl.constexpr,
    BD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    slot = _slots(cache, table + tl.load(rows + token) * table_width, tl.load(positions + token), P)
    wait_for_inputs(PDL)
    tl.store(slot + d, tl.load(k + token * k_stride + d, d < P.key_size), d < P.key_size)


@triton.jit
def _count_from(ranks: tl.tensor, length: tl.tensor, least: tl.tensor) -> tl.tensor:
    found = tl.zeros((_SPAN,), tl.int32)
    for first in range(0, length, _SPAN):
        t = first + tl.arange(0, _SPAN)
        found += ((tl.load(ranks + t, t < length, 0) >= least) & (t < length)).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _keep_best(ranks: tl.tensor, length: tl.tensor, out: tl.tensor, COUNT: tl.constexpr) -> None:
    low, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        low = tl.where(_count_from(ranks, length, low + step) >= COUNT, low + step, low)
        step //= 2
    ties, written = COUNT - _count_from(ranks, length, low + 1), 0
    for first in range(0, length, _SPAN):
        t = first + tl.arange(0, _SPAN)
        rank = tl.load(ranks + t, t < length, 0)
        tied = ((rank == low) & (t < length)).to(tl.int32)
        kept = (((rank > low) & (t < length)) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        tl.store(out + written + tl.cumsum(kept, 0) - 1, t, kept == 1)
        ties, written = ties - tl.sum(tied), written + tl.sum(kept)


@triton.jit(do_not_specialize=["table_width", "num_tokens"], do_not_specialize_on_alignment=["table"])
def _select(
    q: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ranks: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    table_width: int,
    q_stride: int,
    weights_stride: int,
    num_tokens: int,
    P: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`ranks` has a line for each program: integers in the order of the scores."""
    head, d = tl.arange(0, BH), tl.arange(0, BD)[None, :]
    ranks += tl.program_id(0).to(tl.int64) * table_width * P.page_size
    wait_for_inputs(PDL)
    for index in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        length, pages = tl.load(positions + token).to(tl.int32) + 1, table + tl.load(rows + token) * table_width
        if length <= COUNT:
            for first in range(0, COUNT, _SPAN):
                every = first + tl.arange(0, _SPAN)
                tl.store(out + token * COUNT + every, tl.where(every < length, every, -1), every < COUNT)
        else:
            real = (head < HEADS)[:, None] & (d < P.key_size)
            query = tl.load(q + token * q_stride + head[:, None] * P.key_size + d, real, 0.0)
            gains = tl.load(weights + token * weights_stride + head, head < HEADS, 0.0).to(tl.float32)
            for first in range(0, length, BT):
                t = first + tl.arange(0, BT)
                keys = tl.load(_slots(cache, pages, tl.minimum(t, length - 1), P)[:, None] + d, d < P.key_size, 0.0)
                scores = tl.sum(tl.maximum(tl.dot(keys, tl.trans(query), input_precision="ieee"), 0.0) * gains, 1)
                bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
                tl.store(ranks + t, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), t < length)
            tl.debug_barrier()
            _keep_best(ranks, length, out + token * COUNT, COUNT)
            tl.debug_barrier()


def paged_select_keys(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    k_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
) -> Tensor:
    positions, rows, *_, page_table = Step(*step)
    (_, tokens, heads, size), width = q.shape, page_table.shape[2]
    q, k, weights = (as_rows(x.flatten(2)) for x in (q, k, weights))
    cache, programs = (k_cache, page_table[group], positions, rows, width), min(tokens, launch.target.multiprocessors)
    sizes = {"P": Paging(k_cache.stride(0), k_cache.shape[2], size), "BD": max(power_of_2(size), 16)}
    launch(_append, (tokens,), k, *cache, k.stride(0), num_warps=1, **sizes)
    out = q.new_empty((1, tokens, count), dtype=torch.int32)
    ranks = q.new_empty((programs, width * k_cache.shape[2]), dtype=torch.int32)
    blocks = {"BH": max(power_of_2(heads), 16), "BT": 128 // q.element_size(), "num_stages": 2}
    numbers = (q.stride(0), weights.stride(0), tokens)
    launch(_select, (programs,), q, weights, out, ranks, *cache, *numbers, HEADS=heads, COUNT=count, **sizes, **blocks)
    return out
