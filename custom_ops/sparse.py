"""Sparse attention's choice of keys, by a light attention of its own (DeepSeek's lightning indexer)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.paged import plan_for, read_slots, write_slots
from autodeploy.custom_ops.registry import define_op, widen


def _best(q: Tensor, k: Tensor, weights: Tensor, visible: Tensor, count: int) -> Tensor:
    """`k` is (batch, keys, size), and `visible` broadcasts against (batch, queries, keys)."""
    scores = (widen(weights).unsqueeze(2) @ (widen(q) @ widen(k).mT.unsqueeze(1)).relu()).squeeze(2)
    order = scores.masked_fill(~visible, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :count]
    chosen = order.masked_fill(~visible.expand_as(scores).gather(-1, order), -1)
    return F.pad(chosen, (0, count - chosen.shape[-1]), value=-1).int()


def _fake(q: Tensor, k: Tensor, weights: Tensor, count: int, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], count), dtype=torch.int32)


@define_op(_fake)
def select_keys(q: Tensor, k: Tensor, weights: Tensor, count: int) -> Tensor:
    """For each token, the positions of the `count` keys up to its own with the highest `weights @ relu(q @ k)`.

    `q` is (batch, tokens, heads, size), `k` has one head, and `weights` is (batch, tokens, heads). Of equal scores, the
    earlier key wins. The result is (batch, tokens, count), in any order; where keys are too few, it ends in -1.
    """
    at = torch.arange(q.shape[1], device=q.device)
    return _best(q, k[:, :, 0], weights, at <= at[:, None], count)


@define_op(_fake, mutates=("k_cache",))
def paged_select_keys(
    q: Tensor, k: Tensor, weights: Tensor, count: int, k_cache: Tensor, step: Sequence[Tensor], group: int
) -> Tensor:
    """Append `k` to the cache, then `select_keys` for a flat batch. Padding selects position 0."""
    plan = plan_for(step, group, None, None, q.shape[2], k_cache.shape)
    write_slots(k_cache, plan.new_slots, k[0])
    out = torch.full((q.shape[1], count), -1, dtype=torch.int32, device=q.device)
    out[:, 0] = 0
    for tokens, slots, _, queries, keys in plan.parts:
        out[tokens] = _best(
            q[0, tokens], read_slots(k_cache, slots)[:, 0], weights[0, tokens], (keys <= queries)[:, 0], count
        )
    return out[None]
