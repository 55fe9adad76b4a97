"""Finds the layers that repeat, keeps one of each kind, and cuts a graph into what is shown and what is folded."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from autodeploy.errors import unknown_name
from autodeploy.transforms.display.history import View
from autodeploy.transforms.repeats import fold_paths, members, unnumbered
from autodeploy.transforms.snapshot import Op

_MIN_OPS = 3  # or the two products of an nn.Sequential would pass for layers
_MANY = 8


class Twins(NamedTuple):
    """Numbered modules that run the same ops on the same shapes, with the same marks."""

    shown: str
    number: int


class Section(NamedTuple):
    """Consecutive ops."""

    ops: list[Op]
    title: str = ""
    folded: bool = False


def is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def require_module(views: Sequence[View], module: str) -> None:
    paths = {op.module for view in views for op in view.ops.values() if op.flows}
    if not any(is_within(path, module) for path in paths):
        parts = (path.split(".") for path in paths if path)
        raise unknown_name("module", module, {".".join(p[: n + 1]) for p in parts for n in range(len(p))})


def find_twins(views: Sequence[View], module: str) -> dict[str, Twins]:
    """For each numbered module inside `module` that has twins in all the `views`."""
    work: dict[str, Counter[Any]] = defaultdict(Counter)
    sizes: Counter[str] = Counter()
    for index, view in enumerate(views):
        for op in view.ops.values():
            for member in members(op.module) if op.flows else ():
                sizes[member] += 1
                if op.computes:  # the first layer often has views that the others share
                    mark = view.marks.get(op.name)
                    outcome = mark and (mark.label, bool(mark.reason))
                    work[member][index, op.module.removeprefix(member), op.function, op.shape, outcome] += 1
    kinds = defaultdict(list)
    for member, ops in work.items():
        if is_within(member, module):
            kinds[member.rpartition(".")[0], frozenset(ops.items())].append(member)
    twins: dict[str, Twins] = {}
    for alike in kinds.values():
        num_ops = sum(count for (index, *_), count in work[alike[0]].items() if index == 0)
        if len(alike) > (1 if num_ops >= _MIN_OPS else _MANY):
            twins |= dict.fromkeys(alike, Twins(max(alike, key=sizes.__getitem__), len(alike)))
    return twins


def sections(ops: Iterable[Op], twins: dict[str, Twins]) -> list[Section]:
    """Each is a run in the graph's order, so folding one into a box makes no cycle."""

    def hidden_in(op: Op) -> str | None:
        return next(
            (member for member in members(op.module) if member in twins and twins[member].shown != member), None
        )

    def place(op: Op) -> tuple[bool, str]:
        if member := hidden_in(op):
            return True, member.rpartition(".")[0]
        return False, next((member for member in members(op.module)[:1] if unnumbered(member) in lists), "")

    lists = {unnumbered(member) for member in twins}
    runs: list[tuple[tuple[bool, str], list[Op]]] = []
    for key, run in itertools.groupby(ops, place):
        # What a loop does between two folded members is folded with them.
        if key[0] and len(runs) > 1 and runs[-2][0] == key and _is_around(runs[-1][0], key[1]):
            runs[-2:] = [(key, [*runs[-2][1], *runs[-1][1], *run])]
        else:
            runs.append((key, list(run)))

    result = []
    for (folded, path), run_ops in runs:
        if folded:
            inside = {member for op in run_ops if (member := hidden_in(op))}
            result.append(Section(run_ops, fold_paths(inside), True))
        else:
            result.append(Section(run_ops, f"{path}: one of {twins[path].number} alike" if path in twins else path))
    return result


def _is_around(place: tuple[bool, str], container: str) -> bool:
    folded, path = place
    return not folded and is_within(container, path)
