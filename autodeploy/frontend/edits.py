"""Notices the user's own code in transformers' models: hooks, replaced functions and classes of their own."""

import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

_LIBRARIES = {"autodeploy", "transformers", "torch", "accelerate", "huggingface_hub", "kernels"}
_LIBRARIES |= {"typing_extensions", *sys.stdlib_module_names}
_SHARED_CODE = re.compile(r"transformers\.(\w+_utils|activations|conversion_mapping|core_model_loading)")
_AUTO = "transformers.models.auto.modeling_auto"
_MODEL_CODE = re.compile(
    r"transformers\.(models\.(?!auto\.).*\.modeling_|activations|masking_utils|modeling_rope_utils)"
    r"|torch\.nn\.(functional|modules\.)"
)


def is_foreign(function: Any) -> bool:
    """By the function's globals, since a wrapper copies the `__module__` of what it wraps."""
    return function is not None and not _is_library(getattr(function, "__globals__", {}).get("__name__", ""))


def _is_library(name: str) -> bool:
    return name.partition(".")[0] in _LIBRARIES


def runs_foreign_code(model: nn.Module) -> bool:
    hooks = ((*m._forward_pre_hooks.values(), *m._forward_hooks.values(), m.forward) for m in model.modules())
    return any(is_foreign(function) for functions in hooks for function in functions)


def transformers_is_patched(model_type: Any) -> bool:
    """Whether this process has replaced any code that models are built from, or registered its own for this type."""
    loaded = sys.modules.copy()
    if (base := loaded["torch.nn.modules.module"])._global_forward_hooks or base._global_forward_pre_hooks:
        return True
    mappings = (getattr(x, "__dict__", {}) for x in (_members(loaded[_AUTO]) if _AUTO in loaded else ()))
    if any(config.model_type == model_type for mapping in mappings for config in mapping.get("_extra_content", ())):
        return True
    members = {id(x): x for name, file in loaded.items() if _MODEL_CODE.match(name) for x in _members(file)}
    return any((isinstance(x, FunctionType) and is_foreign(x)) or _is_own_module(x) for x in _parts(members.values()))


def _members(file: Any) -> list[Any]:
    return [value for name, value in vars(file).copy().items() if not name.startswith("__")]


def _is_own_module(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module) and not _is_library(value.__module__)


def _parts(members: Iterable[Any]) -> Iterator[Any]:
    """Each member of a file, with its methods if it is a module's class, and its entries if it is a registry."""
    for member in members:
        yield member
        if isinstance(member, type) and issubclass(member, nn.Module):
            yield from (x.__func__ if isinstance(x, staticmethod | classmethod) else x for x in vars(member).values())
        elif isinstance(member, dict):
            yield from list(dict.values(member))  # some build a value when it is looked up


def files_of(model: nn.Module) -> set[Any]:
    """The Python modules that define the model's classes."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return {sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules}


def source_files(model: nn.Module) -> set[str]:
    """Those of the model's classes and configs, and of the helpers that transformers' models share."""
    configs = {type(module.config).__module__ for module in model.modules() if hasattr(module, "config")}
    shared = (file for name, file in sys.modules.copy().items() if name in configs or _SHARED_CODE.fullmatch(name))
    return {path for file in (*files_of(model), *shared) if (path := vars(file).get("__file__"))}
