"""Checks on the values that users pass. Each returns the value in its plain Python type."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from autodeploy.errors import OptionError, unknown_name


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    whole = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not whole or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise OptionError(f"{name} must be an integer {bounds}, not {value!r:.60}.")
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    real = type(value) in (float, int) or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not real or not low <= value <= high or not math.isfinite(value) or (above_low and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
        raise OptionError(f"{name} must be a number {bounds}, not {value!r:.60}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r:.60}.")
    return value


def choice(name: str, value: Any, known: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise unknown_name(name, value, known)
    return value


def require_known(kind: str, given: Mapping[str, Any], dataclass: Any) -> None:
    """Every key of `given` must be a field of `dataclass`."""
    fields = [field.name for field in dataclasses.fields(dataclass)]
    for name in given.keys() - fields:
        raise unknown_name(kind, name, fields)
