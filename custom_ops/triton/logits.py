"""Penalties and logprobs, each in one kernel that keeps no copy of the logits but its result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.sampling import Draw
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv
from autodeploy.custom_ops.triton.sampling import best_of_lanes, lanes_for, read_logits

_INF, _BLOCK, _EDITS = tl.constexpr(float("inf")), tl.constexpr(2048), tl.constexpr(128)
_COLUMNS, _POSITION, _ROW, _TARGET = (tl.constexpr(int(n)) for n in (len(Draw), Draw.POSITION, Draw.ROW, Draw.TARGET))


@triton.jit
def _adjust(
    logits: tl.tensor,
    draws: tl.tensor,
    marks: tl.tensor,
    factors: tl.tensor,
    edits: tl.tensor,
    out: tl.tensor,
    stride: int,
    V: tl.constexpr,
    ROOM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    line, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * _BLOCK
    tokens, draws, out = first + tl.arange(0, _BLOCK), draws + line * _COLUMNS, out + line * V
    wait_for_inputs(PDL)
    x, row = read_logits(logits + line * stride, tokens, V), tl.load(draws + _ROW).to(tl.int64)
    mark, factors, edits = tl.load(marks + row * V + tokens, tokens < V, 0), factors + row * 4, edits + row * 3 * ROOM
    repetition, count = tl.load(factors), tl.load(factors + 3).to(tl.int32)
    x = tl.where(mark == 0, x, x * tl.where(x > 0, 1 / repetition, repetition))
    x -= tl.where(mark > 1, tl.load(factors + 1) + (mark >> 1).to(tl.float32) * tl.load(factors + 2), 0.0)
    tl.store(out + tokens, x, tokens < V)
    tl.debug_barrier()
    for start in range(0, count, _EDITS):
        index = start + tl.arange(0, _EDITS)
        token = tl.load(edits + index, index < count, -1.0).to(tl.int32)
        live = (token >= first) & (token < first + _BLOCK)
        live &= tl.load(draws + _POSITION).to(tl.float32) < tl.load(edits + 2 * ROOM + index, live, 0.0)
        tl.atomic_add(out + token, tl.load(edits + ROOM + index, live, 0.0), live, sem="relaxed")


def adjust_logits(
    launch: Launcher, logits: Tensor, draws: Tensor, marks: Tensor, factors: Tensor, edits: Tensor
) -> Tensor:
    logits, (lines, width) = as_rows(logits), logits.shape
    out = logits.new_empty((lines, width), dtype=torch.float32)
    tensors = (logits, draws, marks, factors, edits, out)
    launch(_adjust, (cdiv(width, _BLOCK.value), lines), *tensors, logits.stride(0), V=width, ROOM=edits.shape[2])
    return out


@triton.jit(do_not_specialize=["count"])
def _score(
    logits: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    stride: int,
    count: int,
    V: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    line, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits, out = logits + line * stride, out + line * (2 + 2 * count)
    wait_for_inputs(PDL)
    target = tl.load(draws + line * _COLUMNS + _TARGET).to(tl.int64)
    own = read_logits(logits, tl.maximum(tl.where(target >= 0, target, tl.load(tokens + line)), 0), V)
    best, holders = best_of_lanes(logits, V, LANES)
    top, mass, likelier = tl.max(best), tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, V, LANES, num_stages=3):
        x = read_logits(logits, start + lane, V)
        mass, likelier = mass + tl.exp(x - top), likelier + (x > own).to(tl.int32)
    total = tl.log(tl.sum(mass))
    tl.store(out, own - top - total)
    tl.store(out + 1, tl.sum(likelier).to(tl.float32) + 1)

    # The best of all lanes goes next, and its own lane finds the one that follows it. Equal logits go in order of id.
    for place in range(count):
        value = tl.max(best)
        token = tl.min(tl.where(best == value, holders, V))
        tl.store(out + 2 + place, token.to(tl.float32))
        tl.store(out + 2 + count + place, value - top - total)
        others = token % LANES + tl.arange(0, DEPTH) * LANES
        rest = read_logits(logits, others, V)
        later = (rest < value) | ((rest == value) & (others > token))
        value = tl.max(tl.where(later, rest, -_INF))
        holders = tl.where(lane == token % LANES, tl.min(tl.where(later & (rest == value), others, V)), holders)
        best = tl.where(lane == token % LANES, value, best)


def score_logits(launch: Launcher, logits: Tensor, draws: Tensor, tokens: Tensor, top: int) -> Tensor:
    logits, (lines, width) = as_rows(logits), logits.shape
    out = logits.new_empty((lines, 2 + 2 * top), dtype=torch.float32)
    launch(_score, (lines,), logits, draws, tokens, out, logits.stride(0), top, **lanes_for(width))
    return out
