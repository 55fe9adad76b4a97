"""Pieces that several kernels share."""

import functools
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from autodeploy.custom_ops.activation import Activation


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """With dependent launch, a program starts while the kernel before it still runs.

    Until this call it may read only what that kernel does not write. It must not write before it, and
    at least one program must make it.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def arrive_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Whether this program is the last of `expected` to arrive. The last one sees what the others stored before."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def prefetch(starts: tl.tensor, first: tl.tensor, end: tl.tensor, LINES: tl.constexpr) -> None:
    """Ask for the 128-byte lines from element `first` of each (n, 1) pointer to be brought into L2. Only a hint."""
    ahead = tl.minimum(first + tl.arange(0, LINES) * (1024 // starts.dtype.element_ty.primitive_bitwidth), end - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [starts + ahead[None, :]], tl.int32, False, 1
    )


@triton.jit
def banded(tile: tl.tensor, token_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tensor:
    """A tile's place. A band of token tiles goes through the weights together, to share them in L2."""
    band, within = tile // (16 * column_tiles) * 16, tile % (16 * column_tiles)
    height = tl.minimum(token_tiles - band, 16)
    return band + within % height, within // height


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x  # the closed form cancels near zero
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.02, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _sigmoid(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    """`ROUGH` is within 2⁻¹¹, in a quarter of the instructions."""
    if ROUGH:
        return 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
    return tl.sigmoid(x)


@functools.cache
def activation_constants(activation: str | None) -> dict[str, Any]:
    function, gated, alpha, limit, shift = Activation.parse(activation) if activation else Activation("")
    return {"FUNCTION": function, "GATED": gated, "ALPHA": alpha, "LIMIT": limit, "SHIFT": shift}


@triton.jit
def apply_activation(
    gate: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    ROUGH: tl.constexpr = False,
) -> tl.tensor:
    """In float32. Comparisons, unlike minimum and maximum, let a NaN through."""
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if FUNCTION == "silu":
        gate *= _sigmoid(ALPHA * gate, ROUGH)
    elif FUNCTION == "gelu" and ROUGH:  # a fit that is within 3e-5 everywhere
        square = tl.minimum(gate * gate, 36.0)
        gate *= _sigmoid(gate * (1.5950158 + square * (0.0740113 - square * 0.000703)), ROUGH)
    elif FUNCTION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        gate *= _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate), ROUGH)
    elif FUNCTION == "relu":
        gate = tl.where(gate < 0, 0.0, gate)
    elif FUNCTION == "relu2":
        gate = tl.where(gate < 0, 0.0, gate * gate)
    else:
        tl.static_assert(FUNCTION == "")
    if GATED:
        gate *= up + SHIFT
    return gate
