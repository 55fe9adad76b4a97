"""Registers a typed Python function as a torch op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_LIBRARY = torch.library.Library("autodeploy", "DEF")

REFERENCES: dict[Any, Callable[..., Any]] = {}
"""Op -> its torch implementation, which is also the CPU path. Calling it directly skips the dispatcher."""
CACHED: set[Any] = set()
"""The ops that keep something in the cache, and so must see every token."""


def define_op(fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Turn a reference implementation into an op overload. `fake` gives the result's shape and dtype."""

    # Not torch.library.custom_op: its first call imports Dynamo, which costs a warm start seconds.
    def register(reference: Callable[..., Any]) -> Any:
        name = reference.__name__
        _LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=mutates))
        _LIBRARY.impl(name, reference, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, fake, "Meta")
        op = getattr(torch.ops.autodeploy, name).default
        op.__doc__ = reference.__doc__
        REFERENCES[op] = reference
        if mutates:
            CACHED.add(op)
        return op

    return register


def like_first(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The fake of an op whose result has its first argument's shape and dtype."""
    return x.new_empty(x.shape)


def widen(x: torch.Tensor) -> torch.Tensor:
    """`x` in the precision that ops compute in: at least float32."""
    return x if x.element_size() >= 4 else x.float()
