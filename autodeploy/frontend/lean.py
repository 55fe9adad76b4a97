"""Spares export the work whose results we would throw away. It is a third of the time for each layer."""

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode


class LeanTracing(torch.overrides.TorchFunctionMode):
    """Enter it inside the traced forward. It changes that one tracer, and nothing that other threads see."""

    def __enter__(self) -> "LeanTracing":
        if mode := get_proxy_mode():
            mode.tracer.record_stack_traces = False  # a node's place is its module's path
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # For one `no_grad` block, even within another, export cuts the whole graph into pieces and joins them again.
        if func is torch._C._set_grad_enabled and args == (torch.is_grad_enabled(),):
            return None
        return func(*args, **(kwargs or {}))
