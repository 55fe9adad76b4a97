"""Copies to and from the device that never wait for it."""

from collections.abc import Iterable

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the running step. torch reuses a pinned block only once it is read."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def aligned_bounds(sizes: Iterable[int], start: int = 0) -> list[tuple[int, int]]:
    """Of runs in one int64 buffer, each on a 16-byte boundary. On any other, kernels would compile once more."""
    bounds = []
    for size in sizes:
        bounds.append((start, start + size))
        start += size + size % 2
    return bounds


class Downloads:
    """Two host buffers, used in turn: one step's results are read while the next step's arrive."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers = [torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda") for _ in range(2)]
        self._turn = 0
        self._views = [(buffer, buffer.numpy()) for buffer in self._buffers]  # kept while the shape stays

    def __call__(self, tensor: torch.Tensor) -> np.ndarray:
        """An array that will hold `tensor` once the current stream has come this far."""
        self._turn ^= 1
        host, array = self._views[self._turn]
        if array.shape != tensor.shape:
            host = self._buffers[self._turn][: tensor.numel()].view(tensor.shape)
            host, array = self._views[self._turn] = host, host.numpy()
        host.copy_(tensor, non_blocking=True)
        return array
