"""Fused collectives on torch's symmetric memory, in which each GPU of one machine reads the others' directly."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor

from autodeploy.compile.kernels import TritonKernels
from autodeploy.custom_ops.triton import one_shot
from autodeploy.distributed.groups import TorchGroup
from autodeploy.distributed.kernels import GroupKernels

PIPELINED_TOKENS = 2048
"""From here on, a product is long enough to hide the sending of its earlier rows."""


class SymmetricKernels(GroupKernels):
    """Few tokens take one kernel for the sum, the residual and the norm. Many overlap the product with its sum.

    In between, and for what is not as wide as `width`, the plain collective runs.
    """

    def __init__(
        self, inner: TritonKernels, group: TorchGroup, device: torch.device, width: int, dtype: torch.dtype, tokens: int
    ) -> None:
        super().__init__(inner, group)
        group.register(device)
        self._launch, self._name, self._width = inner.launcher, group.name, width
        self._memory = symmetric.empty(one_shot.shared_bytes(width, dtype), dtype=torch.uint8, device=device).zero_()
        self._handle = symmetric.rendezvous(self._memory, group.name)  # type: ignore[arg-type]
        self._mailboxes = one_shot.Mailboxes.at(self._handle.buffer_ptrs, group.rank, width, dtype, device)
        if tokens >= PIPELINED_TOKENS:  # it cannot grow while a graph is captured
            symmetric.get_symm_mem_workspace(group.name, 2 * tokens * width * dtype.itemsize // group.size)  # type: ignore
        self._side_stream, self._one = torch.cuda.Stream(device), torch.ones(1, dtype=torch.int32).pin_memory()
        group.barrier(device)  # no rank may signal before all have cleared their memory

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._mailboxes.fit(x):
            return one_shot.all_reduce(self._launch, self._mailboxes, x)
        return super().all_reduce(x)

    def linear_all_reduce(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, size = x.reshape(-1, x.shape[-1]), self._group.size
        fits = isinstance(weight, Tensor) and len(weight) <= self._width and x.dtype == self._mailboxes.dtype
        if len(rows) < PIPELINED_TOKENS or len(rows) % size or bias is not None or not fits:
            return super().linear_all_reduce(x, weight, bias)
        own = torch.ops.symm_mem.fused_matmul_reduce_scatter(rows, weight.T, "sum", 0, self._name)
        return self._group.stack(own).view(*x.shape[:-1], -1)

    def all_reduce_rms_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm_weight: Tensor | None,
        eps: float,
        round_first: bool = False,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Any:
        if not self._mailboxes.fit(residual):
            return super().all_reduce_rms_norm(x, residual, norm_weight, eps, round_first, weight, bias)
        x = x if weight is None else self._linear(x, weight, bias)
        return one_shot.all_reduce_rms_norm(self._launch, self._mailboxes, x, residual, norm_weight, eps, round_first)

    def abort(self) -> None:
        with suppress(RuntimeError), torch.cuda.stream(self._side_stream):  # the device may be lost already
            self._mailboxes.abandoned.copy_(self._one, non_blocking=True)  # loading a kernel would wait for the device

    def close(self) -> None:
        symmetric._group_name_to_workspace_tensor.pop(self._name, None)
