"""Triton kernels for the ops. Each entry of `KERNELS` takes a `Launcher`, and then the op's own arguments."""

from collections.abc import Callable
from typing import Any

import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.step import STATE_LINE
from autodeploy.custom_ops.triton import (
    attention,
    conv,
    cross,
    encoder,
    latent,
    linear,
    logits,
    moe,
    recurrence,
    rowwise,
    sampling,
    sparse,
)
from autodeploy.custom_ops.triton.launcher import Launcher, Target

__all__ = ["KERNELS", "Launcher", "Target", "unsupported"]

KERNELS: dict[Any, Callable[..., Any]] = {
    ops.activate: rowwise.activate,
    ops.add_rms_norm: rowwise.add_rms_norm,
    ops.adjust_logits: logits.adjust_logits,
    ops.cached_conv: conv.cached_conv,
    ops.cached_recurrence: recurrence.cached_recurrence,
    ops.encoder_attention: encoder.encoder_attention,
    ops.expert_linear: moe.expert_linear,
    ops.fused_linear: linear.fused_linear,
    ops.latent_attention: latent.latent_attention,
    ops.moe: moe.moe,
    ops.paged_attention: attention.paged_attention,
    ops.paged_cross_attention: cross.paged_cross_attention,
    ops.paged_select_keys: sparse.paged_select_keys,
    ops.rms_norm: rowwise.rms_norm,
    ops.route: moe.route,
    ops.sample: sampling.sample,
    ops.score_logits: logits.score_logits,
    ops.store_keys: cross.store_keys,
    torch.ops.aten.layer_norm.default: rowwise.layer_norm,
    torch.ops.aten.linear.default: linear.fused_linear,
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_EXPERTS = 4096


def unsupported(op: Any, args: dict[str, Any], target: Target) -> str | None:
    """Why `op`'s kernel cannot run on `target`, or None. Tensors in `args` need only a shape and a dtype."""
    first = next(iter(args.values()))
    if target.capability < 80:
        return f"the kernels need an Ampere GPU or later, and this one has compute capability {target.capability / 10}"
    if first.dtype not in _DTYPES:
        return f"there is no kernel for {first.dtype}"
    if op in (ops.paged_attention, ops.encoder_attention):
        return attention.unsupported(args["q"], args["k"], args["v"], target)
    if op is ops.paged_cross_attention:  # a cache has no spec
        return attention.unsupported(first, first, first, target)
    if op is ops.latent_attention:
        return latent.unsupported(args["q"], args["q_extra"], target)
    if op is ops.paged_select_keys and (first.shape[2] > sparse.MAX_HEADS or first.shape[3] > sparse.MAX_SIZE):
        return f"keys can be chosen by at most {sparse.MAX_HEADS} heads of size {sparse.MAX_SIZE}"
    if op is ops.cached_conv and (taps := args["weight"].shape[1]) > conv.MAX_TAPS:
        return f"a convolution can span at most {conv.MAX_TAPS} tokens, not {taps}"
    if op is ops.cached_recurrence and first.shape[-1] > STATE_LINE:
        return f"a recurrence's keys can have at most {STATE_LINE} features, not {first.shape[-1]}"
    if (op in (ops.rms_norm, ops.add_rms_norm) or args.get("norm_eps")) and first.shape[-1] > rowwise.MAX_ROW:
        return f"a norm can span at most {rowwise.MAX_ROW} features, not {first.shape[-1]}"
    if (
        op in (ops.moe, ops.expert_linear)
        and (count := args["up" if op is ops.moe else "weight"].shape[0]) > _MAX_EXPERTS
    ):
        return f"there can be at most {_MAX_EXPERTS} experts, not {count}"
    return None
