"""The ops of a sharded graph: collectives, and a rank's part of a tensor.

A graph names no group. The references use the one that `Group.active` has set, and an engine binds its own.
"""

import abc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.norm import add_rms_norm
from autodeploy.custom_ops.registry import REFERENCES, define_op, like_first

_active: ContextVar["Group"] = ContextVar("group")


class Group(abc.ABC):
    """Ranks that make the same calls in the same order."""

    rank: int
    size: int

    @abc.abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""

    @abc.abstractmethod
    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""

    def all_gather(self, x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
        if missing := max(sizes) - x.shape[axis]:
            x = F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, missing))
        return torch.cat([part.narrow(axis, 0, size) for part, size in zip(self.stack(x), sizes, strict=True)], axis)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def _group() -> Group:
    if (group := _active.get(None)) is None:
        raise RuntimeError("One rank's graph cannot run alone. Run all of them with `in_lockstep`.")
    return group


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    return x.new_empty((*x.shape[:axis], size, *x.shape[axis + 1 :]))


@define_op(like_first)
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's `x`. Nothing else may read `x`, since an engine sums in place."""
    return _group().all_reduce(x.clone(memory_format=torch.contiguous_format))


@define_op(lambda x, axis, sizes: _resized(x, axis, sum(sizes)))
def all_gather(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """Every rank's `x`, joined along `axis`, where they have `sizes`."""
    return _group().all_gather(x, axis, sizes)


@define_op(lambda x, weight, *_: _resized(x, x.ndim - 1, len(weight)))
def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The sum of every rank's product."""
    return _group().all_reduce(F.linear(x, weight, bias))


@define_op(lambda x, residual, *_: (like_first(residual), like_first(residual)))
def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    round_first: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` of the sum of every rank's `x`, or of every rank's product of `x` and `weight`."""
    total = REFERENCES[all_reduce](x) if weight is None else REFERENCES[linear_all_reduce](x, weight, bias)
    return REFERENCES[add_rms_norm](total.view(residual.shape), residual, norm_weight, eps, round_first)


COLLECTIVES = (all_reduce, all_gather, linear_all_reduce, all_reduce_rms_norm)


@define_op(lambda weight, ids, first: weight.new_empty((*ids.shape, weight.shape[1])))
def embed_part(weight: Tensor, ids: Tensor, first: Tensor) -> Tensor:
    """Look `ids` up in a table's rows from `first` on. An id outside them gives zeros."""
    rows = ids - first
    inside = rows.clamp(0, len(weight) - 1)
    return F.embedding(inside, weight).masked_fill_((inside != rows).unsqueeze(-1), 0)


@define_op(like_first)
def own_experts(experts: Tensor, numbers: Tensor) -> Tensor:
    """This rank's `numbers` for the chosen experts. Ids out of range, as while kernels only compile, do no harm."""
    return numbers.take(experts.clamp(0, len(numbers) - 1))


def spans_of(table: Sequence[int], rank: int) -> list[tuple[int, int]]:
    return [(table[i + 1], table[i + 2]) for i in range(0, len(table), 3) if table[i] == rank]


def _part_fake(x: Tensor, axis: int, table: Sequence[int], rank: int) -> Any:
    return _resized(x, axis, sum(end - start for start, end in spans_of(table, rank)))


@define_op(_part_fake)
def rank_part(x: Tensor, axis: int, table: Sequence[int], rank: int) -> Tensor:
    """A rank's slices of a weight, joined. `table` has a (rank, start, end) for each slice of each rank.

    With all ranks in the table, one compiled graph serves every rank whose parts have the same sizes.
    """
    return torch.cat([x.narrow(axis, start, end - start) for start, end in spans_of(table, rank)], axis)
