"""Works out the fake result of a call. With symbolic sizes that is slow, and every layer repeats the same calls."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


@contextmanager
def sharing_results() -> Iterator[None]:
    """Within it, like calls on one graph share a result, which then does not tell whose memory it is a view of."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def fake_call(mode: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    results, key = _results.get(), (mode, target, _outline(args), _outline(list(kwargs.items())))
    if results is not None and key in results:
        return results[key]
    with mode, enable_python_dispatcher(), torch.no_grad():  # C++ composites cannot take symbolic sizes
        value = target(*args, **kwargs)
    # A size that depends on data is a new unknown at each call.
    if results is not None and isinstance(value, torch.Tensor | tuple) and not free_unbacked_symbols(value):
        results[key] = value
    return value


def _outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, _outline((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return value.node.expr if isinstance(value, torch.SymInt) else repr(value)  # repr tells 1 from 1.0 and True
