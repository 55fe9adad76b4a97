"""The sizes that steps are padded to, and their CUDA graphs."""

from collections.abc import Callable, Hashable
from typing import Any

import torch


def _ladder(limit: int, first: int, stride: Callable[[int], int]) -> list[int]:
    sizes = [first]
    while sizes[-1] < limit:
        sizes.append(sizes[-1] + stride(1 << sizes[-1].bit_length() - 1))
    return [*sizes[:-1], limit]


def batch_sizes(limit: int) -> list[int]:
    """Padding is almost free while reading the weights bounds a step, and under an eighth once arithmetic does."""
    return _ladder(limit, 1, lambda octave: octave if octave < 16 else min(octave // 2, max(16, octave // 8)))


def token_counts(limit: int) -> list[int]:
    return _ladder(limit, 16, lambda octave: octave if octave < 128 else max(min(octave // 2, 128), octave // 8))


class Graphs:
    """Graphs that share one memory pool. A result is valid until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def capture(self, key: Hashable, function: Callable[[], Any]) -> None:
        """Record `function` on the current stream, without running it."""
        graph = torch.cuda.CUDAGraph()
        # Relaxed: other threads may use the device meanwhile, and a kernel may be loaded on its first call.
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        try:
            result = function()
        finally:
            graph.capture_end()
        self._graphs[key] = graph, result

    def replay(self, key: Hashable) -> Any:
        graph, result = self._graphs[key]
        graph.replay()
        return result
