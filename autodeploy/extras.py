"""Checks that an optional part of the package is installed."""

from importlib.util import find_spec

from autodeploy.errors import OptionError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise OptionError(
            f"{purpose} needs the {extra!r} extra of autodeploy-compiler ({', '.join(missing)} not found). "
            f"In the project's folder, run: pip install '.[{extra}]'"
        )
