"""Names a device and a dtype in the same way for every backend."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import torch


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, threads: {torch.get_num_threads()}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
