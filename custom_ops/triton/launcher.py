"""Launches kernels for one engine on one device."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton

NUM_COUNTERS = 2**16


@dataclass(frozen=True)
class Target:
    """What kernel choices depend on. A smaller one than the real device's is valid too."""

    capability: int
    shared_memory: int
    """Bytes that one program can have."""
    multiprocessors: int

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type != "cuda":
            return Target(80, 101376, 4)  # Triton's interpreter
        gpu: Any = torch.cuda.get_device_properties(device)
        return Target(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


class Launcher:
    def __init__(self, target: Target, device: torch.device) -> None:
        self.target = target
        self.counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)
        """For programs that share a sum to find the last of them. Kernels find and leave them at zero."""
        self._compiling: list[Any] | None = None

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options["PDL"] = options["launch_pdl"] = self.target.dependent_launch
        options["enable_fp_fusion"] = True
        if self._compiling is None:
            kernel[grid](*args, **options)
        else:
            self._compiling.append(kernel.warmup(*args, grid=grid, **options))

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, kernels are compiled in parallel and not run, so their outputs hold anything."""
        kernels: list[Any] = []
        self._compiling = kernels
        try:
            with ThreadPoolExecutor(min(16, os.cpu_count() or 1), "autodeploy-compile") as pool:
                with triton.AsyncCompileMode(pool, ignore_errors=True):  # the real launch raises them again
                    yield
                compiled = (kernel.kernel if isinstance(kernel, triton.FutureKernel) else None for kernel in kernels)
                # Each signature also needs a C launcher, which Triton would build one at a time.
                distinct = {tuple(kernel.src.signature.values()): kernel for kernel in compiled if kernel is not None}
                build = triton.runtime.driver.active.launcher_cls
                list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), distinct.values()))
        finally:
            self._compiling = None


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_2(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a matrix whose rows are contiguous: a view, where one exists."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()
