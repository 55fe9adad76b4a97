"""Attention over a cache of latents, which serve every head as both keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import among, attend
from autodeploy.custom_ops.paged import plan_for, read_slots, write_slots
from autodeploy.custom_ops.registry import define_op, like_first


@define_op(like_first, mutates=("k_cache", "v_cache"))
def latent_attention(
    q: Tensor,
    q_extra: Tensor,
    latent: Tensor,
    extra: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """`paged_attention` with queries `[q | q_extra]`, one head of keys `[latent | extra]`, and values `latent`.

    `k_cache` holds only `extra`, so that each latent is stored and read once. `indices` are as for `attention`.
    """
    plan = plan_for(step, group, None, None, q.shape[2], v_cache.shape)
    write_slots(k_cache, plan.new_slots, extra[0])
    write_slots(v_cache, plan.new_slots, latent[0])
    queries, out = torch.cat((q, q_extra), -1)[0], q.new_zeros(q.shape[1:])
    for tokens, slots, visible, *_ in plan.parts:
        visible = visible if indices is None else among(indices[0, tokens], slots.shape[2])
        values = read_slots(v_cache, slots).to(q.dtype)
        keys = torch.cat((values, read_slots(k_cache, slots).to(q.dtype)), -1)
        out[tokens] = attend(queries[tokens].transpose(1, 2), keys, values, scale, None, sinks, visible).transpose(1, 2)
    return out[None]
