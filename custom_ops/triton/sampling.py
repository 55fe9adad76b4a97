"""Sampling with no sort. A program takes one line of logits, and deals its tokens out to lanes.

Sums stay within lanes during a pass. A draw picks a lane by its mass, and then one of that lane's few tokens.
Top-p rejects: a token outside the nucleus rules out all that are no likelier, and the draw is repeated.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.sampling import NOT_FINITE, SEED_BITS, Draw
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2

_INF = tl.constexpr(float("inf"))
_COLUMNS, _NOT_FINITE, _NEXT_ROUND = tl.constexpr(len(Draw)), tl.constexpr(NOT_FINITE), tl.constexpr(2**SEED_BITS)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _SEED, _POSITION, _ROW, _ = (tl.constexpr(int(column)) for column in Draw)


@triton.jit
def read_logits(logits: tl.tensor, tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, tokens < V, -_INF).to(tl.float32)


@triton.jit
def best_of_lanes(logits: tl.tensor, V: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane's greatest logit, and its first token with it. NaN counts as +inf."""
    lane = tl.arange(0, LANES)
    best, starts = tl.full((LANES,), -_INF, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, V, LANES, num_stages=3):
        x = read_logits(logits, start + lane, V)
        x = tl.where(x == x, x, _INF)
        best, starts = tl.maximum(best, x), tl.where(x > best, start, starts)
    return best, starts + lane


@triton.jit
def _mass(
    logits: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    V: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Each lane's mass, of the logits that are at least `floor` and more than `above`."""
    mass = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, V, LANES, num_stages=3):
        mass += _weigh(read_logits(logits, start + tl.arange(0, LANES), V), top, scale, floor, above)
    return mass


@triton.jit
def _weigh(x: tl.tensor, top: tl.tensor, scale: tl.tensor, floor: tl.tensor, above: tl.tensor) -> tl.tensor:
    return tl.where((x >= floor) & (x > above), tl.exp2((x - top) * scale), 0.0)


@triton.jit
def _pick(mass: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """An index with probability in proportion to its mass; never one with none, however the sums round."""
    index, ends = tl.arange(0, SIZE), tl.cumsum(mass, 0)
    past = tl.min(tl.where((mass > 0) & (ends > uniform * tl.max(ends)), index, SIZE))
    return tl.minimum(past, tl.max(tl.where(mass > 0, index, 0)))


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """At least `low` and less than `high`."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle >= low) & (middle < high), middle, low)


@triton.jit
def _kth(
    logits: tl.tensor, best: tl.tensor, top: tl.tensor, k: tl.tensor, V: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The k-th greatest logit, by bisection. That of the lanes' bests is no greater, and mostly equal."""
    low, high = tl.where(k <= LANES, tl.min(best), -_INF), top
    while (low < high) & (k <= LANES):
        pivot = _middle(low, high)
        if tl.sum((best > pivot).to(tl.int32)) >= k:
            low = tl.min(tl.where(best > pivot, best, _INF))
        else:
            high = tl.max(tl.where(best <= pivot, best, -_INF))
    high, passes = top, 0
    while low < high:
        pivot = tl.where(passes < 2, low, _middle(low, high))
        count, higher = tl.zeros((LANES,), tl.int32), tl.full((LANES,), _INF, tl.float32)
        lower = tl.full((LANES,), -_INF, tl.float32)
        for start in range(0, V, LANES):
            x = read_logits(logits, start + tl.arange(0, LANES), V)
            count += (x > pivot).to(tl.int32)
            higher, lower = (
                tl.minimum(higher, tl.where(x > pivot, x, _INF)),
                tl.maximum(lower, tl.where(x > pivot, -_INF, x)),
            )
        if tl.sum(count) >= k:
            low = tl.min(higher)
        else:
            high = tl.max(lower)
        passes += 1
    return low


@triton.jit
def _sample(
    logits: tl.tensor,
    draws: tl.tensor,
    last_tokens: tl.tensor,
    out: tl.tensor,
    stride: int,
    V: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    logits, draws = logits + line * stride, draws + line * _COLUMNS
    wait_for_inputs(PDL)
    temperature, row = tl.load(draws + _TEMPERATURE).to(tl.float32), tl.load(draws + _ROW).to(tl.int64)
    best, holders = best_of_lanes(logits, V, LANES)
    top = tl.max(best)
    token, finite = tl.min(tl.where(best == top, holders, V - 1)), tl.abs(top) < _INF

    if finite & (temperature > 0):
        scale, floor, above = (
            1.4426950408889634 / temperature,
            tl.full((), -_INF, tl.float32),
            tl.full((), -_INF, tl.float32),
        )
        top_k, top_p = tl.load(draws + _TOP_K).to(tl.int32), tl.load(draws + _TOP_P).to(tl.float32)
        if top_k > 0:
            floor = _kth(logits, best, top, top_k, V, LANES)
        mass = _mass(logits, top, scale, floor, above, V, LANES)
        nucleus, min_p = top_p * tl.sum(mass), tl.load(draws + _MIN_P).to(tl.float32)
        if min_p > 0:
            floor = tl.maximum(floor, top + tl.minimum(tl.log2(min_p), 0.0) / scale)
            mass = _mass(logits, top, scale, floor, above, V, LANES)

        seed, position = tl.load(draws + _SEED).to(tl.int64), tl.load(draws + _POSITION).to(tl.int32)
        drawing = finite
        while drawing:
            for_lane, for_token, _, _ = tl.rand4x(seed, position)
            seed += _NEXT_ROUND
            lane = _pick(mass, for_lane, LANES)
            x = read_logits(logits, lane + tl.arange(0, DEPTH) * LANES, V)
            token = lane + _pick(_weigh(x, top, scale, floor, above), for_token, DEPTH) * LANES
            above = tl.load(logits + token).to(tl.float32)
            drawing = (top_p < 1) & (above < top)
            if drawing:
                mass = _mass(logits, top, scale, floor, above, V, LANES)
                drawing = tl.sum(mass) >= nucleus
    tl.store(last_tokens + row, token)
    tl.store(out + line, tl.where(finite, token, _NOT_FINITE))


def lanes_for(width: int) -> dict[str, int]:
    lanes = min(4096, max(32, power_of_2(width) // 4))  # never by the number of lines: a seed must give one result
    return {"V": width, "LANES": lanes, "DEPTH": power_of_2(cdiv(width, lanes)), "num_warps": max(1, lanes // 256)}


def sample(launch: Launcher, logits: Tensor, draws: Tensor, last_tokens: Tensor) -> Tensor:
    logits, (lines, width) = as_rows(logits), logits.shape
    out = logits.new_empty(lines, dtype=torch.int64)
    launch(_sample, (lines,), logits, draws, last_tokens, out, logits.stride(0), **lanes_for(width))
    return out
