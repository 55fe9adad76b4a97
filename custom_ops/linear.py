"""A matrix product with its neighbours folded in."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.norm import rms_norm
from autodeploy.custom_ops.registry import REFERENCES, define_op


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, *_: Any) -> Tensor:
    width = Activation.parse(activation).width(weight.shape[0]) if activation else weight.shape[0]
    return x.new_empty((*x.shape[:-1], width))


@define_op(_fake)
def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    residual_is_dead: bool = False,
) -> Tensor:
    """`activation(linear(rms_norm(x))) + residual`. The norm is on when `norm_eps` is given.

    `residual_is_dead` promises that nothing reads the residual afterwards, so a kernel may write the result over it.
    """
    if norm_eps is not None:
        x = REFERENCES[rms_norm](x, norm_weight, norm_eps)
    out = F.linear(x, weight, bias)
    if activation:
        out = Activation.parse(activation)(out)
    return out if residual is None else out + residual
