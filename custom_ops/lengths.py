"""The length of each token's sequence, for rotary angles that depend on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import define_op, like_first
from autodeploy.custom_ops.step import Step


@define_op(like_first)
def sequence_lengths(positions: Tensor, switch: int, restarts: bool) -> Tensor:
    """For each of the (batch, tokens) positions, the length of the sequence when that token is computed.

    Lengths up to `switch` must all have the same effect. With `restarts`, so must all greater ones, and a sequence
    that grows past `switch` is computed again. Otherwise a prompt counts as a whole, and a later token up to itself.
    """
    return torch.full_like(positions, positions.shape[1])


@define_op(like_first)
def cached_lengths(positions: Tensor, step: Sequence[Tensor], group: int) -> Tensor:
    """`sequence_lengths` for a flat batch. Each row's table in `group` starts with the length at which it began."""
    _, rows, *_, page_table = Step(*step)
    return torch.maximum(positions + 1, page_table[group, :, 0].index_select(0, rows))
