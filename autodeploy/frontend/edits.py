"""Notices the user's own code in transformers' models: hooks, replaced functions and classes of their own."""

import sys
from types import FunctionType
from typing import Any

from torch import nn

_LIBRARIES = {
    "autodeploy",
    "transformers",
    "torch",
    "accelerate",
    "huggingface_hub",
    "kernels",
} | sys.stdlib_module_names


def is_foreign(function: Any) -> bool:
    """By the function's globals, since a wrapper copies the `__module__` of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is not None and home.partition(".")[0] not in _LIBRARIES


def runs_foreign_code(model: nn.Module) -> bool:
    hooks = ((*m._forward_pre_hooks.values(), *m._forward_hooks.values(), m.forward) for m in model.modules())
    return any(is_foreign(function) for functions in hooks for function in functions)


def transformers_is_patched() -> bool:
    """Whether this process has replaced a function, or a module's forward, in any modelling code that it imported."""
    files = (file for name, file in sys.modules.copy().items() if name.startswith("transformers.models."))
    members = (x for file in files if ".modeling_" in file.__name__ for x in list(vars(file).values()))
    functions = (getattr(x, "forward", None) if isinstance(x, type) else x for x in members)
    return any(isinstance(function, FunctionType) and is_foreign(function) for function in functions)


def files_of(model: nn.Module) -> set[Any]:
    """The Python modules that define the model's classes."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return {sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules}
