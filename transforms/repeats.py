"""Module paths that differ only in their numbers, as those of repeated layers do."""

import itertools
import re
from collections.abc import Callable, Iterable

_SERIAL = re.compile(r"_\d+(?=`)")  # of a node that a reason names
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def unnumbered(path: str) -> str:
    return _INDEX.sub("*", path)


def members(path: str) -> list[str]:
    """The numbered modules that hold `path`, outermost first: `layers.3` and `layers.3.experts.0`."""
    return [path[: index.end()] for index in _INDEX.finditer(path)]


def group_alike[Item](items: Iterable[Item], describe: Callable[[Item], tuple[str, str]]) -> list[list[Item]]:
    """Groups of items whose module path and text are the same, but for layer numbers and node numbers."""
    groups: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        path, text = describe(item)
        groups.setdefault((unnumbered(path), _SERIAL.sub("", text)), []).append(item)
    return list(groups.values())


def fold_paths(paths: Iterable[str]) -> str:
    """Paths that differ only in their numbers, as one: `layers.{0-3,7}.mlp`."""
    columns = (set(parts) for parts in zip(*(path.split(".") for path in paths), strict=True))
    return ".".join(parts.pop() if len(parts) == 1 else f"{{{fold_numbers(map(int, parts))}}}" for parts in columns)


def fold_numbers(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    if len(ordered) > 4 and len(steps := {b - a for a, b in itertools.pairwise(ordered)}) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},...,{ordered[-1]}"
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
