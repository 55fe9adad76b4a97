"""Binds a graph's collectives to an engine's group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autodeploy import custom_ops as ops
from autodeploy.compile.kernels import Kernels
from autodeploy.custom_ops import collectives
from autodeploy.custom_ops.collectives import Group


class GroupKernels(Kernels):
    """`inner`'s kernels, with the group's plain collectives."""

    def __init__(self, inner: Kernels, group: Group) -> None:
        self.name, self._inner, self._group = inner.name, inner, group
        self._linear = inner.implementation(torch.ops.aten.linear.default)
        self._add_rms_norm = inner.implementation(ops.add_rms_norm)

    def implementation(self, op: Any) -> Callable[..., Any]:
        own: dict[Any, Callable[..., Any]] = {
            collectives.all_reduce: self.all_reduce,
            collectives.all_gather: self._group.all_gather,
            collectives.linear_all_reduce: self.linear_all_reduce,
            collectives.all_reduce_rms_norm: self.all_reduce_rms_norm,
        }
        return own.get(op) or self._inner.implementation(op)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(x)

    def linear_all_reduce(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.all_reduce(self._linear(x, weight, bias))

    def all_reduce_rms_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm_weight: Tensor | None,
        eps: float,
        round_first: bool = False,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        total = self.all_reduce(x) if weight is None else self.linear_all_reduce(x, weight, bias)
        return self._add_rms_norm(total.view(residual.shape), residual, norm_weight, eps, round_first)

    def abort(self) -> None:
        """End any kernel that waits for another rank."""

    def close(self) -> None:
        """Release what is not freed with this object."""
