"""The little that must outlive an engine on a GPU."""

import weakref
from collections import defaultdict
from typing import Any

import torch

_idle: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_wreckage: list[Any] = []


def lend_stream(device: torch.device, owner: Any) -> torch.cuda.Stream:
    """A stream for as long as `owner` lives. They are reused, because torch keeps a cuBLAS workspace for each one."""
    try:
        stream = _idle[device].pop()
    except IndexError:
        stream = torch.cuda.Stream(device)
    weakref.finalize(owner, _idle[device].append, stream)
    return stream


def keep_if_device_is_lost(stream: torch.cuda.Stream | None, *things: Any) -> bool:
    """After a device fault, no memory can be used again, and freeing what is pinned or captured aborts the process."""
    try:
        if stream is not None:
            stream.query()
    except RuntimeError:
        _wreckage.append(things)
        return True
    return False
