"""RMS normalisation over the last axis."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import REFERENCES, define_op, like_first, widen


@define_op(like_first)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, round_first: bool = False) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`. With `round_first`, it is rounded to x's dtype before the weight."""
    wide = widen(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = (normed.to(x.dtype) if round_first else normed) * weight
    return normed.to(x.dtype).contiguous()


@define_op(lambda x, *_: (like_first(x), like_first(x)))
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, round_first: bool = False
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = (x + residual).contiguous()
    return REFERENCES[rms_norm](total, weight, eps, round_first), total
