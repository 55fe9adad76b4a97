"""The product of many tokens with a matrix, or with their experts' matrices, on tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.triton.common import (
    activation_constants,
    apply_activation,
    arrive_last,
    banded,
    prefetch,
    wait_for_inputs,
)
from autodeploy.custom_ops.triton.launcher import NUM_COUNTERS, Launcher, cdiv, power_of_2
from autodeploy.custom_ops.triton.packed import (
    FP8_BLOCK,
    Matrix,
    by_thread,
    has_groups,
    load_groups,
    operands,
    scaled,
    unpack,
)
from autodeploy.custom_ops.triton.tiling import Tiling


class Groups(NamedTuple):
    """Which (token, choice) pairs chose each expert."""

    pairs: Tensor  # (experts, all pairs) int32, filled from the left
    counts: Tensor  # (experts,) int32


@triton.jit
def _unpacking_sums(
    inputs: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tensor:
    """(rows, tokens). The weight is the left operand, which alone can go from registers into Hopper's products."""
    RUN: tl.constexpr = min(Q.span, BK)
    IN_FP8: tl.constexpr = inputs.dtype.element_ty.primitive_bitwidth == 8
    AFTER: tl.constexpr = Q.groups > 1 and RUN == BK and (IN_FP8 or inputs.shape[0] < BK)  # scale sums, not weights
    k, word = tl.arange(0, BK)[None, :], tl.arange(0, BK // Q.per_word)[None, :]
    codes += row[:, None] * (K // Q.per_word) + first // Q.per_word + word
    sums = tl.zeros((row.shape[0], inputs.shape[0]), tl.float32)
    for start in tl.range(first, end, BK, num_stages=STAGES):  # named here, or the scales are not pipelined
        scale, zero = load_groups(scales, zeros, row, start, BK, RUN, Q, True)
        a = tl.load(inputs, live if EVEN_K else live & (k < K - start), 0.0)
        b = unpack(tl.load(codes) if EVEN_K else tl.load(codes, word * Q.per_word < K - start, 0.0), zero, a.dtype, Q)
        if Q.groups > 1 and not AFTER:
            b = scaled(b, scale, Q)
        a, b = tl.trans(by_thread(a, Q)), by_thread(b, Q)
        if AFTER:
            sums += tl.dot(b, a, input_precision="ieee") * scale
        else:
            sums = tl.dot(b, a, sums, input_precision="ieee")
        inputs += BK
        codes += BK // Q.per_word
    return sums


@triton.jit(do_not_specialize=["M"])
def _matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    Q: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    CHOICES: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EVEN_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # A gated tile holds each output's gate row and then its up row, so that one thread ends with both.
    PARTS: tl.constexpr = 2 if GATED else 1
    tile, column_tiles = tl.program_id(0), tl.cdiv(N * PARTS, BN)
    if pairs is None:
        tile_m, tile_n = banded(tile, tl.cdiv(M, BM), column_tiles)
    else:
        tile_m, tile_n = tile // column_tiles, tile % column_tiles
    lane = tile_n * BN + tl.arange(0, BN)
    row = (tl.minimum(lane // PARTS, N - 1) + lane % PARTS * N).to(tl.int64)
    span = tl.cdiv(K, BK * SPLITS) * BK
    first = tl.program_id(1) * span
    if PDL and PREFETCH > 0:
        prefetch(weight + row[:, None] * (K // Q.per_word), first // Q.per_word, K // Q.per_word, PREFETCH)
    wait_for_inputs(PDL)

    if pairs is None:
        m = tile_m * BM + tl.arange(0, BM)
        live = m < M
        m = m.to(tl.int64)
    else:
        e = tl.arange(0, BE)
        sizes = tl.load(counts + e, e < EXPERTS, 0)
        tiles = (sizes + (BM - 1)) // BM
        before = tl.cumsum(tiles, 0) <= tile_m
        expert = tl.sum(before.to(tl.int32)).to(tl.int64)
        if expert >= EXPERTS:
            return
        place = (tile_m - tl.sum(tl.where(before, tiles, 0))) * BM + tl.arange(0, BM)
        size = tl.load(counts + expert)
        live = place < size
        m = tl.load(pairs + expert * M + place, live, 0).to(tl.int64)
        row += expert * (PARTS * N)

    k = first + tl.arange(0, BK)
    inputs, weights = x + (m // CHOICES)[:, None] * K + k[None, :], weight + row[None, :] * K + k[:, None]
    if scales is not None and (x_scales is None or Q.groups > 1):
        end = tl.minimum(first + span, K)
        sums = tl.trans(
            _unpacking_sums(inputs, live[:, None], weight, scales, zeros, row, first, end, K, BK, EVEN_K, STAGES, Q)
        )
    else:
        sums = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
        for start in range(0, tl.minimum(span, K - first), BK):
            inside = k < K - start
            a = tl.load(inputs, live[:, None] if EVEN_K else live[:, None] & inside[None, :], 0.0)
            b = tl.load(weights) if EVEN_K else tl.load(weights, inside[:, None], 0.0)
            if SWAP:
                sums = tl.dot(tl.trans(b), tl.trans(a), sums, input_precision="ieee")
            else:
                sums = tl.dot(a, b, sums, input_precision="ieee")
            inputs += BK
            weights += BK
        if SWAP:
            sums = tl.trans(sums)
    if x_scales is not None:
        sums *= tl.load(x_scales + m // CHOICES, live, 0.0)[:, None]
    if scales is not None and Q.groups == 1:
        sums *= tl.trans(load_groups(scales, None, row, 0, 1, 1, Q)[0])

    if SPLITS > 1:
        cells = partials + tile * (SPLITS * BM * BN) + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :]
        tl.store(cells + tl.program_id(1) * (BM * BN), sums, live[:, None])
        if not arrive_last(counters + tile, SPLITS):
            return
        sums = tl.zeros((BM, BN), tl.float32)
        for split in tl.static_range(SPLITS):
            sums += tl.load(cells + split * (BM * BN), live[:, None], 0.0, cache_modifier=".cg")
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (BM, BN // 2, 2)))
    else:
        gate, up = sums, sums
    gate = apply_activation(gate, up, FUNCTION, GATED, ALPHA, LIMIT, SHIFT)
    n = tile_n * (BN // PARTS) + tl.arange(0, BN // PARTS)
    where, stored = m[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :]
    if residual is not None:
        gate += tl.load(residual + where, stored, 0.0).to(tl.float32)
    tl.store(out + where, gate, stored)


def matmul(
    launch: Launcher,
    tiling: Tiling,
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None = None,
    groups: Groups | None = None,
    x_scales: Tensor | None = None,
) -> None:
    """Contiguous matrices: each line of `out` from its line of `x`, and with `groups`, from its expert's weight.

    With `x_scales`, `x` is FP8 too, with those scales for its rows.
    """
    (lines, width), (outputs, inputs) = out.shape, weight.shape[-2:]
    experts = len(weight) if groups else 0
    if x_scales is not None and has_groups(weight):
        tiling = tiling._replace(rows=min(max(tiling.rows, 64), 128), depth=min(tiling.depth, FP8_BLOCK))
    tiles = (min(lines, lines // tiling.tokens + experts) if groups else cdiv(lines, tiling.tokens)) * cdiv(
        outputs, tiling.rows
    )
    partials = counters = None
    if tiling.splits > 1:
        assert tiles <= NUM_COUNTERS
        partials = x.new_empty(tiles * tiling.splits * tiling.tokens * tiling.rows, dtype=torch.float32)
        counters = launch.counters
    stored, form = operands(weight, launch.target)
    tensors = (x, x_scales, *stored, bias, residual, *(groups or (None, None)), partials, counters, out)
    launch(
        _matmul,
        (tiles, tiling.splits),
        *(*tensors, lines, width, inputs),
        Q=form,
        EXPERTS=experts,
        BE=power_of_2(experts),
        CHOICES=lines // len(x),
        **activation_constants(activation),
        BM=tiling.tokens,
        BN=tiling.rows,
        BK=tiling.depth,
        SPLITS=tiling.splits,
        EVEN_K=inputs % tiling.depth == 0,
        PREFETCH=tiling.prefetch,
        SWAP=tiling.swap,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
