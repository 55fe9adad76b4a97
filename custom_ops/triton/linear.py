"""Chooses how to compute a product, by its number of tokens."""

import torch
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.triton.gated import gated, suits_gated
from autodeploy.custom_ops.triton.gemv import gemv
from autodeploy.custom_ops.triton.launcher import Launcher
from autodeploy.custom_ops.triton.matmul import matmul
from autodeploy.custom_ops.triton.rowwise import activate, rms_norm
from autodeploy.custom_ops.triton.tiling import dense_tiling


def fused_linear(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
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
    shape, x = (*x.shape[:-1], width), x.reshape(-1, inputs)
    residual = None if residual is None else residual.reshape(-1, width).contiguous()
    if len(x) == 1:
        out = x.new_empty((1, width))
        gemv(launch, out, x.contiguous(), weight, bias, activation, residual, norm_weight, norm_eps)
        return out.view(shape)

    tiling = dense_tiling(len(x), outputs, inputs, bool(activation), launch.target)
    if norm_eps is not None:
        x = rms_norm(launch, x, norm_weight, norm_eps)
    plain_gate = width < outputs and bias is None and residual is None
    if activation and plain_gate and suits_gated(x, width, launch.target):
        out = gated(launch, x.contiguous(), weight, activation)
    elif tiling is not None:
        out, tiling = x.new_empty((len(x), width)), tiling.within(launch.target, x.element_size())
        matmul(launch, tiling, out, x.contiguous(), weight, bias, activation, residual)
    elif residual is not None and bias is None and not activation:
        out = residual.addmm_(x, weight.T) if residual_is_dead else residual.addmm(x, weight.T)
    else:
        out = torch.nn.functional.linear(x, weight, bias)
        out = activate(launch, out, activation) if activation else out
        out = out if residual is None else out.add_(residual)
    return out.view(shape)
