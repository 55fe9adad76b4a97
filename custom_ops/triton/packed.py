"""Reads a `QuantisedMatrix` inside a kernel."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.quantised import QuantisedMatrix
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.fp8 import for_kernel, widen
from autodeploy.custom_ops.triton.launcher import Launcher, Target, cdiv

Matrix = Tensor | QuantisedMatrix
FP8_BLOCK = 128
"""The depth of a tile when FP8 tokens meet a weight whose scale changes along the row."""
_MAX_ROUNDED_ROW = 65536  # one program holds a token while it finds its scale


class Form(NamedTuple):
    """How a matrix is stored. Kernels take it as one compile-time constant."""

    kind: str = ""
    """Empty for a plain tensor."""
    per_word: int = 1
    """Columns in each element of the codes. Four-bit codes come as 32-bit words."""
    groups: int = 1
    """Scales in a row."""
    group: int = 2**30
    span: int = 2**30
    """The largest power of two such that aligned runs of as many columns share a scale."""
    whole_words: bool = False
    """Whether the scales and zeros can be read as 32-bit words."""


def operands(weight: Matrix, target: Target) -> tuple[tuple[Tensor, Tensor | None, Tensor | None], Form]:
    """The codes, scales and zeros, and their form."""
    if isinstance(weight, Tensor):
        return (weight, None, None), Form()
    form = Form(weight.kind, 1 if weight.kind == "fp8" else 8)
    if (groups := weight.scales.shape[-1]) > 1:
        form = form._replace(groups=groups, group=weight.group, span=math.gcd(weight.group, form.span))
        form = form._replace(whole_words=weight.scales.numel() % 4 == 0)
    assert form.span >= 8 and (form.per_word == 1 or weight.shape[-1] % 8 == 0), "a word holds eight columns"
    codes = for_kernel(weight.codes, target) if weight.kind == "fp8" else weight.codes.view(torch.int32)
    return (codes, weight.scales, weight.zeros), form


def multiplies_in_fp8(weight: Matrix, target: Target) -> bool:
    """Whether to round the tokens too, for tensor cores that are then twice as fast."""
    if not (isinstance(weight, QuantisedMatrix) and weight.kind == "fp8" and weight.rounds_inputs and target.has_fp8):
        return False
    return (not has_groups(weight) or weight.group % FP8_BLOCK == 0) and weight.shape[-1] <= _MAX_ROUNDED_ROW


def has_groups(weight: Matrix) -> bool:
    return isinstance(weight, QuantisedMatrix) and weight.scales.shape[-1] > 1


@triton.jit
def _load(start: tl.tensor, where: tl.tensor, AS_WORDS: tl.constexpr) -> tl.tensor:
    """Triton pipelines no load of less than a word."""
    dtype: tl.constexpr = start.dtype.element_ty
    COUNT: tl.constexpr = 32 // dtype.primitive_bitwidth
    if AS_WORDS and COUNT > 1:
        word = tl.load(start.to(tl.pointer_type(tl.uint32)) + where // COUNT)
        word >>= (where % COUNT * dtype.primitive_bitwidth).to(tl.uint32)
        return word.to(tl.uint8 if COUNT == 4 else tl.uint16).to(dtype, bitcast=True)
    return tl.load(start + where)


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BK: tl.constexpr,
    RUN: tl.constexpr,
    Q: tl.constexpr,
    PIPELINED: tl.constexpr = False,
) -> tl.tensor:
    """The scale and the zero, in float32, of each row's runs in the `BK` columns from `start`: (rows, runs) each."""
    where = rows[:, None] * Q.groups + tl.minimum((start + tl.arange(0, BK // RUN) * RUN) // Q.group, Q.groups - 1)
    scale = _load(scales, where, PIPELINED and Q.whole_words)
    if Q.kind == "mxfp4":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    zero = tl.full(where.shape, 8, tl.uint8) if zeros is None else _load(zeros, where, PIPELINED and Q.whole_words)
    return scale.to(tl.float32), zero.to(tl.float32)


@triton.jit
def _by_run(values: tl.tensor, width: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = values.shape[0]
    runs: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], (rows, runs, width // runs)), (rows, width))


@triton.jit
def _pair(words: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """Codes `INDEX` and `INDEX + 4` lie in the two halves of a word, where a few bit operations make floats of both."""
    both = words >> (4 * INDEX)
    if Q.kind == "mxfp4":
        both = (both & 0x00070007) << (6 if dtype == tl.bfloat16 else 9) | (both & 0x00080008) << 12
    else:
        both = both & 0x000F000F | (0x43004300 if dtype == tl.bfloat16 else 0x64006400)
    return tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def unpack(codes: tl.tensor, zero: tl.tensor, dtype: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """A tile's values before scaling. Every `dtype` holds them exactly."""
    if Q.kind == "fp8":
        values = codes if codes.dtype == dtype else widen(codes).to(tl.float32)
    else:
        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        even = tl.join(_pair(codes, 0, half, Q), _pair(codes, 2, half, Q))
        odd = tl.join(_pair(codes, 1, half, Q), _pair(codes, 3, half, Q))
        values = tl.reshape(tl.join(even, odd), (codes.shape[0], 8 * codes.shape[1]))
        if Q.kind == "mxfp4":
            values *= 2.0**126 if half == tl.bfloat16 else 2.0**14
        else:
            values -= _by_run((zero + (128 if half == tl.bfloat16 else 1024)).to(half), values.shape[1])
    return values.to(dtype)


@triton.jit
def by_thread(tile: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """Columns reordered so that the values which a thread gives the tensor cores are neighbours in the weight.

    It then reads 16 bytes at once, not one. A product is the same if both of its operands are reordered.
    """
    rows: tl.constexpr = tile.shape[0]
    depth: tl.constexpr = tile.shape[1]
    if Q.per_word == 8:
        tile = tl.permute(tl.reshape(tile, (rows, 4, depth // 32, 2, 4)), (0, 2, 4, 1, 3))
    return tl.reshape(tile, (rows, depth))


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    exact: tl.constexpr = values.dtype if Q.kind == "mxfp4" and values.dtype == tl.bfloat16 else tl.float32
    return (values.to(exact) * _by_run(scale.to(exact), values.shape[1])).to(values.dtype)


@triton.jit
def strip_sums(tile: tl.tensor, x: tl.tensor, scale: tl.tensor, zero: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """One token's products with a strip, summed within each of `scale`'s runs."""
    BN: tl.constexpr = scale.shape[0]
    RUNS: tl.constexpr = scale.shape[1]
    BK: tl.constexpr = x.shape[0]
    if Q.kind == "fp8":
        values, unit, x_scaled = widen(tile).to(tl.float32), 1.0, x
    else:
        # Read as a float32, a masked word is a tiny multiple of its code, so no conversion is needed.
        a, b = tl.join(_code(tile, 0, Q), _code(tile, 4, Q)), tl.join(_code(tile, 2, Q), _code(tile, 6, Q))
        c, d = tl.join(_code(tile, 1, Q), _code(tile, 5, Q)), tl.join(_code(tile, 3, Q), _code(tile, 7, Q))
        values = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (BN, BK))
        if Q.kind == "mxfp4":
            unit, x_scaled = 2.0**62, x * 2.0**64
        else:
            unit, x_scaled = 2.0**85, x * ((127 + 64 - tl.arange(0, BK) % 4 * 4) << 23).to(tl.float32, bitcast=True)
    sums = tl.sum(tl.reshape(values * x_scaled[None, :], (BN, RUNS, BK // RUNS)), 2) * unit
    if Q.kind == "int4":
        sums -= zero * tl.sum(tl.reshape(x, (RUNS, BK // RUNS)), 1)[None, :]
    return sums * scale


@triton.jit
def _code(words: tl.tensor, INDEX: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    if Q.kind == "mxfp4":
        bits = (words << (28 - 4 * INDEX)) >> 6 & -0x7E400000
    else:
        bits = words >> (INDEX // 4 * 16) & (15 << (INDEX % 4 * 4))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _dequantise(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    N: int,
    K: tl.constexpr,
    Q: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows, start = tl.minimum(tl.program_id(0) * BN + tl.arange(0, BN), N - 1).to(tl.int64), tl.program_id(1) * BK
    word, k = start // Q.per_word + tl.arange(0, BK // Q.per_word)[None, :], start + tl.arange(0, BK)[None, :]
    tile = tl.load(codes + rows[:, None] * (K // Q.per_word) + word, word < K // Q.per_word, 0.0)
    scale, zero = load_groups(scales, zeros, rows, start, BK, min(Q.span, BK), Q)
    wait_for_inputs(PDL)
    tl.store(out + rows[:, None] * K + k, scaled(unpack(tile, zero, out.dtype.element_ty, Q), scale, Q), k < K)


def dequantise(launch: Launcher, weight: QuantisedMatrix, dtype: torch.dtype) -> Tensor:
    (outputs, inputs), (tensors, form) = weight.shape, operands(weight, launch.target)
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    launch(_dequantise, (cdiv(outputs, 16), cdiv(inputs, 256)), *tensors, out, outputs, K=inputs, Q=form, BN=16, BK=256)
    return out
