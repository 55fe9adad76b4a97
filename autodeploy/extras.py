"""Checks that an optional part of the package is installed."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from autodeploy.errors import OptionError

_DISTRIBUTION = "autodeploy-compiler"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise OptionError(
            f"{purpose} needs the {extra!r} extra of {_DISTRIBUTION} ({', '.join(missing)} not found). {_remedy(extra)}"
        )


def _remedy(extra: str) -> str:
    """It names the extra's own packages: this one is on no index, and its folder or wheel may be gone."""
    pip = [sys.executable, "-m", "pip", "install"]
    installer = pip if find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    with suppress(metadata.PackageNotFoundError):
        if requirements := list(_requirements(extra)):
            return f"Run: {shlex.join([*installer, *requirements])}"
    return f"In the project's folder, run: {shlex.join([*installer, f'.[{extra}]'])}"


def _requirements(extra: str) -> Iterator[str]:
    for one in map(Requirement, metadata.requires(_DISTRIBUTION) or ()):
        if one.marker and one.marker.evaluate({"extra": extra}) and not one.marker.evaluate({"extra": ""}):
            if one.name == _DISTRIBUTION:
                yield from (text for inner in sorted(one.extras) for text in _requirements(inner))
            else:
                yield f"{one.name}{one.specifier}"
