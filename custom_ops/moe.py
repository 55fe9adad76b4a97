"""Mixtures of experts. Expert weights are stacked as (experts, outputs, inputs)."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.registry import define_op, like_first, widen


def _by_expert(experts: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each chosen expert, with the indices into `experts.flatten()` that chose it."""
    chosen, order = experts.flatten().sort(stable=True)
    ids, counts = chosen.unique_consecutive(return_counts=True)
    return (pair for pair in zip(ids.tolist(), order.split(counts.tolist()), strict=True) if pair[0] >= 0)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return F.linear(x, weight[expert], None if bias is None else bias[expert])


@define_op(lambda x, experts, weight, *_: x.new_empty((*experts.shape, weight.shape[1])))
def expert_linear(x: Tensor, experts: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each token through each of its experts: (tokens, k, outputs).

    `experts` is (tokens, k). `x` is (tokens, inputs), or (tokens, k, inputs) with an input for each choice.
    """
    choices_per_input = experts.shape[1] if x.ndim == 2 else 1
    x, out = x.flatten(0, -2), x.new_empty((experts.numel(), weight.shape[1]))
    for expert, choices in _by_expert(experts):
        out[choices] = _apply(x[choices // choices_per_input], weight, bias, expert)
    return out.view(*experts.shape, weight.shape[1])


@define_op(like_first)
def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The weighted sum of `down(activation(up(x)))` over each token's experts, plus `residual`.

    `x` is (tokens, hidden); `experts` and `weights` are (tokens, k). A gated `up` has its gate rows first.
    An expert of -1 is another rank's, and adds nothing.
    """
    out, act, weights = widen(x.new_zeros(x.shape)), Activation.parse(activation), weights.flatten()
    for expert, choices in _by_expert(experts):
        tokens = choices // experts.shape[1]
        result = _apply(act(_apply(x[tokens], up, up_bias, expert)), down, down_bias, expert)
        out.index_add_(0, tokens, (widen(result) * weights[choices, None]).to(out.dtype))
    return (out if residual is None else out + residual).to(x.dtype)


def _route_fake(logits: Tensor, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.int64), widen(logits.new_empty(shape))


@define_op(_route_fake)
def route(logits: Tensor, k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    """Softmax routing: the `k` likeliest experts, best first, and their probabilities in at least float32."""
    weights, experts = widen(logits).softmax(-1).topk(k)
    return experts, weights / weights.sum(-1, keepdim=True) if renormalise else weights
