"""Chooses how to compute a product, by its number of tokens and the form of its weight."""

import torch
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.quantised import QuantisedMatrix
from autodeploy.custom_ops.triton.gemv import gemv
from autodeploy.custom_ops.triton.launcher import Launcher
from autodeploy.custom_ops.triton.matmul import matmul
from autodeploy.custom_ops.triton.packed import Matrix, dequantise, has_groups, multiplies_in_fp8
from autodeploy.custom_ops.triton.resident import resident, suits_resident
from autodeploy.custom_ops.triton.rowwise import activate, rms_norm, to_fp8
from autodeploy.custom_ops.triton.tiling import dense_tiling, fp8_tiling, unpacking_tiling


def fused_linear(
    launch: Launcher,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    residual_is_dead: bool = False,
) -> Tensor:
    """`weight` is a contiguous matrix that no kernel writes, so it can be read before the kernel ahead has ended."""
    outputs, inputs = weight.shape
    width = Activation.parse(activation).width(outputs) if activation else outputs
    shape, x = (*x.shape[:-1], width), x.reshape(-1, x.shape[-1])
    residual = None if residual is None else residual.reshape(-1, width).contiguous()
    if isinstance(weight, QuantisedMatrix) and weight.order is not None:
        x = x if norm_eps is None else rms_norm(launch, x, norm_weight, norm_eps)
        x, norm_weight, norm_eps = x.index_select(1, weight.order), None, None

    if len(x) == 1:
        out = x.new_empty((1, width))
        gemv(launch, out, x.contiguous(), weight, bias, activation, residual, norm_weight, norm_eps)
    elif multiplies_in_fp8(weight, launch.target):
        codes, x_scales = to_fp8(launch, x, norm_weight, norm_eps)
        if x.element_size() == 2 and not has_groups(weight) and suits_resident(codes, outputs, width, launch.target):
            out = (
                x.new_empty((len(x), width)) if residual is None else residual if residual_is_dead else residual.clone()
            )
            resident(launch, out, codes, weight, bias, activation, x_scales, add=residual is not None)
        else:
            out = x.new_empty((len(x), width))
            tiling = fp8_tiling(len(x), outputs, inputs, launch.target).within(launch.target, 1)
            matmul(launch, tiling, out, codes, weight, bias, activation, residual, x_scales=x_scales)
    else:
        x = x if norm_eps is None else rms_norm(launch, x, norm_weight, norm_eps)
        out = _unrounded(launch, x, weight, bias, activation, residual, residual_is_dead, width)
    return out.view(shape)


def _unrounded(
    launch: Launcher,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    residual_is_dead: bool,
    width: int,
) -> Tensor:
    """Several tokens, in their own dtype."""
    tiling, sizes, target = None, (len(x), len(weight), x.shape[1]), launch.target
    if isinstance(weight, QuantisedMatrix) and not (tiling := unpacking_tiling(*sizes, target)):
        weight = dequantise(launch, weight, x.dtype)
    tiling = tiling or dense_tiling(*sizes, bool(activation), target)
    # With no gate there are twice as many values to activate, which pays only where that may be rough.
    fusable = isinstance(weight, Tensor) and activation and (width < len(weight) or x.dtype == torch.bfloat16)
    if fusable and residual is None and suits_resident(x, len(weight), width, target):
        resident(launch, out := x.new_empty((len(x), width)), x.contiguous(), weight, bias, activation)
        return out
    if tiling is not None:
        out, tiling = x.new_empty((len(x), width)), tiling.within(target, x.element_size())
        matmul(launch, tiling, out, x.contiguous(), weight, bias, activation, residual)
        return out
    assert isinstance(weight, Tensor)
    if residual is not None and bias is None and not activation:
        return residual.addmm_(x, weight.T) if residual_is_dead else residual.addmm(x, weight.T)
    out = torch.nn.functional.linear(x, weight, bias)
    out = activate(launch, out, activation) if activation else out
    return out if residual is None else out.add_(residual)
