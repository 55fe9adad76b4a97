"""Sizes the pool of cache pages."""

import bisect
from collections.abc import Callable

import psutil
import torch

from autodeploy.errors import NotEnoughMemoryError
from autodeploy.runtime.tables import Paging

GIB = 2**30
_CPU_POOL_BYTES = 2 * GIB  # touched only as pages are first used
_GRAPH_BYTES = GIB // 2  # the driver's own, for kernels and graphs


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def pool_bytes(device: torch.device, rehearse: Callable[[], None], fraction: float, reserved: int, wanted: int) -> int:
    """What the cache may take, once the largest step and `reserved` bytes have room.

    A CPU shares its memory with everything else, so its pool stays modest unless more is `wanted`.
    """
    if device.type != "cuda":
        return min(max(_CPU_POOL_BYTES, wanted), int(free_bytes(device) * fraction))
    torch.cuda.empty_cache()
    rehearse()
    torch.cuda.synchronize(device)
    free = free_bytes(device)
    torch.cuda.empty_cache()
    return max(0, min(int(free * fraction), free - reserved - _GRAPH_BYTES))


def longest_sequence(paging: Paging, capacity: int, limit: int) -> int:
    """The longest sequence, up to `limit`, that `capacity` pages can serve. Its last token needs no slot."""
    length = bisect.bisect_right(range(limit), capacity, key=paging.peak_pages)
    if length < 2 <= limit:
        raise NotEnoughMemoryError(
            "No memory is left for the cache. Free some, lower max_batch_size or max_num_tokens, or raise the limits "
            "in kv_cache_config."
        )
    return length
