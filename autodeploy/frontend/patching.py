"""Replaces functions of transformers' modelling files while a model is traced."""

import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autodeploy.errors import UnsupportedModelError
from autodeploy.frontend.edits import is_foreign

_patching = threading.RLock()


def refuse(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot compile this model: its `{name}` {reason}.")


def _layers(function: Any) -> list[Any]:
    """Its outermost wrapper, and the torch code inside. With the `kernels` package, a module holds the wrapper."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return [function, inspect.unwrap(function)]


@contextmanager
def replacing(files: set[Any], names: Collection[str], ours: Callable[..., Any]) -> Iterator[None]:
    """For this thread, calls go to `ours(name, original, arguments)`. A function that the user has replaced stays."""
    thread = threading.get_ident()

    def replacement(name: str, original: Any) -> Callable[..., Any]:
        signature = inspect.signature(plain := _layers(original)[-1])

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return ours(name, plain, {key: value for key, value in bound.arguments.items() if key != "kwargs"})

        return call

    with _patching:
        found = [(file, name, vars(file)[name]) for file in files for name in names if name in vars(file)]
        found = [entry for entry in found if not any(map(is_foreign, _layers(entry[2])))]
        for file, name, original in found:
            setattr(file, name, replacement(name, original))
        try:
            yield
        finally:
            for file, name, original in found:
                setattr(file, name, original)
