"""Norms, activations and rounding to FP8, on their own."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.quantised import FP8
from autodeploy.custom_ops.triton.common import activation_constants, apply_activation, wait_for_inputs
from autodeploy.custom_ops.triton.fp8 import LARGEST, for_kernel, narrow
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2

MAX_ROW = 65536


@triton.jit(do_not_specialize=["num_rows"])
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: int,
    x_stride: int,
    residual_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    CENTRED: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (row < num_rows) & (column < WIDTH)
    wait_for_inputs(PDL)
    values = tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32)
    if weight is not None:
        gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + column, live, 0.0).to(tl.float32)
        values = values.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, values, live)
        values = values.to(tl.float32)
    if CENTRED:
        values = tl.where(column < WIDTH, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    if weight is not None:
        if ROUND_FIRST:
            values = values.to(out.dtype.element_ty).to(tl.float32)
        values *= gain
    if bias is not None:
        values += shift
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1)[:, None] * (1 / LARGEST), 2.0**-120)
        tl.store(scales + row, scale, row < num_rows)
        values = narrow(values * (1 / scale), out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, values, live)


def _normalise(
    launch: Launcher,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    round_first: bool,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    centred: bool = False,
) -> tuple[Tensor, Tensor | None]:
    out = x.new_empty(x.shape, dtype=x.dtype if scales is None else FP8)
    total = None if residual is None else x.new_empty(x.shape)
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    (count, width), block = x.shape, power_of_2(x.shape[1])
    rows = max(1, 1024 // block)
    strides = (x.stride(0), 0 if residual is None else residual.stride(0))
    sizes = {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(max(block // 512, 4), 32)}
    tensors = (
        x,
        residual,
        None if weight is None else weight.contiguous(),
        for_kernel(out, launch.target),
        total,
        scales,
        None if bias is None else bias.contiguous(),
    )
    options = {"NORM": eps is not None, "CENTRED": centred, "ROUND_FIRST": round_first}
    launch(_rms_norm, (cdiv(count, rows),), *tensors, count, *strides, eps or 0.0, **sizes, **options)
    return out, total


def rms_norm(launch: Launcher, x: Tensor, weight: Tensor | None, eps: float, round_first: bool = False) -> Tensor:
    return _normalise(launch, x, None, weight, eps, round_first)[0]


def add_rms_norm(
    launch: Launcher, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, round_first: bool = False
) -> tuple[Tensor, Tensor | None]:
    return _normalise(launch, x, residual, weight, eps, round_first)


def layer_norm(
    launch: Launcher,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor:
    """It takes all that torch's does."""
    if len(shape) > 1 or shape[0] > MAX_ROW or x.dtype == torch.float64:
        return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)
    return _normalise(launch, x, None, weight, eps, False, bias=bias, centred=True)[0]


def to_fp8(
    launch: Launcher, x: Tensor, norm_weight: Tensor | None = None, norm_eps: float | None = None
) -> tuple[Tensor, Tensor]:
    """A matrix's codes and each row's scale, after the norm if `norm_eps` is given."""
    scales = x.new_empty(len(x), dtype=torch.float32)
    return _normalise(launch, x, None, norm_weight, norm_eps, False, scales)[0], scales


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    width: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    gate = tl.load(x + row * x_stride + column, column < width, 0.0).to(tl.float32)
    up = tl.load(x + row * x_stride + width + column, column < width, 0.0).to(tl.float32) if GATED else gate
    tl.store(
        out + row * width + column, apply_activation(gate, up, FUNCTION, GATED, ALPHA, LIMIT, SHIFT), column < width
    )


def activate(launch: Launcher, x: Tensor, activation: str) -> Tensor:
    width = Activation.parse(activation).width(x.shape[-1])
    out, x = x.new_empty((*x.shape[:-1], width)), as_rows(x)
    grid = (len(x) * cdiv(width, 1024),)
    launch(_activate, grid, x, out, x.stride(0), width, BLOCK=1024, **activation_constants(activation))
    return out
