"""Engine options: merged from files and flags, and translated for an engine that names them otherwise."""

from collections.abc import Iterable, Mapping
from typing import Any

from autodeploy.bench.backends import find_backend
from autodeploy.errors import OptionError


def merge_options(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key within a section too. None leaves a key as it was."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
                merged[name] = merge_options(merged[name], value)
            elif value is not None:
                merged[name] = value
    return merged


def options_for(backend: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The shared options, under those in the backend's own part of the `backends` section."""
    sections = options.get("backends") or {}
    if not isinstance(sections, Mapping) or not all(isinstance(own or {}, Mapping) for own in sections.values()):
        raise OptionError("`backends` must hold a section of options for each backend's name.")
    shared = {name: value for name, value in options.items() if name != "backends"}
    own = (section or {} for name, section in sections.items() if find_backend(name).name == backend)
    return merge_options(shared, *own)


def translate(
    backend: str, options: Mapping[str, Any], kept: Iterable[str] = (), renamed: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """`options` under a backend's own names. A key of the cache's section is written `kv_cache_config.NAME`."""
    names, flat = {name: name for name in kept} | dict(renamed or {}), dict(options)
    if isinstance(flat.get("kv_cache_config"), Mapping):
        flat |= {f"kv_cache_config.{key}": value for key, value in flat.pop("kv_cache_config").items()}
    if unknown := [name for name in flat if name not in names]:
        raise OptionError(
            f"The {backend} backend cannot honour {', '.join(unknown)}. Remove it, or move it to another backend's "
            "section under `backends` in the --config file."
        )
    return {names[name]: value for name, value in flat.items()}
