"""The product of one token with a matrix, or with its chosen experts' matrices. Bound by reading the weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.triton.common import activation_constants, apply_activation, prefetch, wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, cdiv, power_of_2
from autodeploy.custom_ops.triton.packed import Form, Matrix, load_groups, operands, strip_sums


class Strip(NamedTuple):
    """A program reads `rows` rows of the weight, `depth` columns at a time."""

    rows: int
    depth: int
    warps: int
    prefetch: int = 0
    """128-byte lines of each row, after the first `depth` columns, to fetch while the kernel before still runs."""


@triton.jit
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    eps: float,
    N: tl.constexpr,
    K: tl.constexpr,
    Q: tl.constexpr,
    CHOICES: tl.constexpr,
    NORM: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # A gated strip holds each output's gate row and then its up row.
    PARTS: tl.constexpr = 2 if GATED else 1
    line, k = tl.program_id(1).to(tl.int64), tl.arange(0, BK)
    lane = tl.program_id(0) * BN + tl.arange(0, BN)
    row = (tl.minimum(lane // PARTS, N - 1) + lane % PARTS * N).to(tl.int64)
    if experts is not None:
        wait_for_inputs(PDL)
        expert = tl.load(experts + line)
        if expert < 0:
            return
        row += expert * (PARTS * N)
    word = tl.arange(0, BK // Q.per_word)[None, :]
    strip = weight + row[:, None] * (K // Q.per_word) + word
    tile = tl.load(strip, word < K // Q.per_word, 0.0, eviction_policy="evict_first")
    RUN: tl.constexpr = min(Q.span, 16 if Q.per_word == 1 else 32) if scales is not None else 1  # one thread's columns
    if RUN > 1:
        scale, zero = load_groups(scales, zeros, row, 0, BK, RUN, Q)
    if experts is None:
        if PDL and PREFETCH > 0 and K > BK:
            prefetch(weight + row[:, None] * (K // Q.per_word), BK // Q.per_word, K // Q.per_word, PREFETCH)
        wait_for_inputs(PDL)

    sums, squares = tl.zeros((BN, BK // RUN), tl.float32), tl.zeros((BK,), tl.float32)
    for start in tl.static_range(0, K, BK):
        live = k < K - start
        if start > 0:
            tile = tl.load(
                strip + start // Q.per_word, word < (K - start) // Q.per_word, 0.0, eviction_policy="evict_first"
            )
            if RUN > 1:
                scale, zero = load_groups(scales, zeros, row, start, BK, RUN, Q)
        values = tl.load(x + line // CHOICES * K + start + k, live, 0.0).to(tl.float32)
        if NORM:
            squares += values * values
        if norm_weight is not None:
            values *= tl.load(norm_weight + start + k, live, 0.0).to(tl.float32)
        if RUN > 1:
            sums += strip_sums(tile, values, scale, zero, Q)
        else:
            sums += tile.to(tl.float32) * values[None, :]
    result = tl.sum(sums, 1)
    if NORM:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BN // 2, 2)))
    else:
        gate, up = result, result
    gate = apply_activation(gate, up, FUNCTION, GATED, ALPHA, LIMIT, SHIFT)
    n = tl.program_id(0) * (BN // PARTS) + tl.arange(0, BN // PARTS)
    if residual is not None:
        gate += tl.load(residual + line * N + n, n < N, 0.0).to(tl.float32)
    tl.store(out + line * N + n, gate, n < N)


def choose_strip(outputs: int, inputs: int, form: Form) -> Strip:
    """A narrow product's programs are few, and follow a short kernel, so their weights can be on the way by then."""
    ahead = 16 * (outputs <= min(inputs, 4096))
    if form.per_word == 8:
        if outputs > 8192 or inputs <= 1024:
            return Strip(16, min(max(power_of_2(inputs), 32), 1024), 4)
        if outputs > 4096:
            return Strip(8, 2048, 4)
        return Strip(16, 2048, 8, ahead * (inputs <= 8192)) if outputs > 3072 else Strip(4, 2048, 2, ahead)
    if form.kind:
        depth = min(max(power_of_2(inputs), 32), 2048)
        return Strip(4, depth, 4, ahead) if outputs <= 4096 and 1024 <= inputs <= 8192 else Strip(8, depth, 4)
    if inputs <= 1024:
        depth = min(power_of_2(inputs), 512)
        return Strip(min((4096 if outputs > 4096 else 2048) // depth, 32), depth, 4, ahead)
    if inputs <= 2048:
        return Strip(4 if 2048 < outputs < 8192 else 2, 1024, 4, ahead)
    return Strip(2, 1024 if inputs <= 4096 and outputs > 1024 else 2048, 4, ahead)


def gemv(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    experts: Tensor | None = None,
) -> None:
    """Contiguous matrices: each line of `out` from its line of `x`, and with `experts`, from that expert's weight."""
    (lines, width), (outputs, inputs) = out.shape, weight.shape[-2:]
    (codes, scales, zeros), form = operands(weight, launch.target)
    rows, depth, warps, lines_ahead = choose_strip(outputs, inputs, form)
    sizes = {"N": width, "K": inputs, "CHOICES": lines // len(x), "BN": rows, "BK": depth, "num_warps": warps}
    options = (
        sizes | activation_constants(activation) | {"NORM": norm_eps is not None, "Q": form, "PREFETCH": lines_ahead}
    )
    tensors = (x, codes, scales, zeros, bias, residual, norm_weight, experts, out)
    launch(_gemv, (cdiv(outputs, rows), lines), *tensors, norm_eps or 0.0, **options)


@triton.jit
def _mix_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    CHOICES: tl.constexpr,
    BC: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, choice, k = tl.program_id(1).to(tl.int64), tl.arange(0, BC), tl.arange(0, BK)[None, None, :]
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    pair = token * CHOICES + tl.minimum(choice, CHOICES - 1)
    wait_for_inputs(PDL)
    expert = tl.load(experts + pair)[:, None]
    row = expert * N + tl.minimum(n, N - 1)[None, :]
    sums = tl.zeros((BC, BN, BK), tl.float32)
    for start in tl.static_range(0, K, BK):
        live = (k < K - start) & (expert >= 0)[:, :, None]
        tile = tl.load(weight + row[:, :, None] * K + start + k, live, 0.0, eviction_policy="evict_first")
        values = tl.load(x + pair[:, None, None] * K + start + k, k < K - start, 0.0)
        sums += tile.to(tl.float32) * values.to(tl.float32)
    results = tl.where(expert >= 0, tl.sum(sums, 2), 0.0)  # another rank's line of x holds anything
    if bias is not None:
        results += tl.load(bias + row, expert >= 0, 0.0).to(tl.float32)
    result = tl.sum(results * tl.load(shares + pair, choice < CHOICES, 0.0).to(tl.float32)[:, None], 0)
    if residual is not None:
        result += tl.load(residual + token * N + n, n < N, 0.0).to(tl.float32)
    tl.store(out + token * N + n, result, n < N)


def mix_gemv(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    experts: Tensor,
    shares: Tensor,
) -> None:
    """For each token, the sum of its experts' products, each with its own line of `x` and weighted by its share."""
    (tokens, choices), (_, outputs, inputs) = experts.shape, weight.shape
    rows, depth, warps = 2, max(32, min(power_of_2(inputs), 2048 // power_of_2(choices))), 4
    sizes = {"N": outputs, "K": inputs, "CHOICES": choices, "BC": power_of_2(choices), "BN": rows, "BK": depth}
    tensors = (x, weight, bias, residual, experts, shares, out)
    launch(_mix_gemv, (cdiv(outputs, rows), tokens), *tensors, num_warps=warps, **sizes)
