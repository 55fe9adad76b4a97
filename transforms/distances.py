"""Evaluates a mask for every length at once, if its elements depend only on the distance from key to query.

Each tensor on the way to the mask is a function of one number: an index, or the difference of two. A table of that
function stands for the tensor at any length. An op that cannot be shown to keep this form ends the attempt.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from autodeploy.transforms.graph import (
    PERMUTE,
    RESHAPE,
    SLICE,
    arguments,
    aten,
    is_op,
    is_pointwise,
    is_tensor,
    may_change,
    shape,
    source,
    val,
)
from autodeploy.transforms.probe import constant, fill_value, number

HORIZON = 2**20
"""The greatest distance tabulated when the length has no bound. Its scores would take 4 TiB for each head."""

_OF_A_DIFFERENCE = (aten.sub, aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)
_ELEMENTWISE = (aten.__and__, aten.__or__, aten.__xor__, aten.rsub, aten.floor_divide)
_COPIES = (aten.expand, aten.clone, aten.contiguous, aten.lift_fresh_copy)


class Profile(NamedTuple):
    """A tensor whose element is `table[reach + i - j]`, with i its index on the axis `plus` and j on `minus`.

    Axes count from the end, and None stands for an index of 0. With neither axis, the table has one entry.
    """

    table: Tensor
    plus: int | None = None
    minus: int | None = None

    @property
    def is_uniform(self) -> bool:
        return self.plus is None and self.minus is None

    def along(self, plus: int | None, minus: int | None) -> Tensor | None:
        """The table in terms of these axes, if the tensor depends on no others."""
        if self.is_uniform or self[1:] == (plus, minus):
            return self.table
        return self.table.flip(0) if self[1:] == (minus, plus) else None

    @property
    def step(self) -> float | None:
        """The slope of the table, if it is a straight line over one axis."""
        if self.minus is not None or self.plus is None or self.table.element_size() < 4:  # narrow types wrap or round
            return None
        steps = self.table.diff()
        return steps[0].item() if (steps == steps[0]).all() else None


class Profiles:
    """The profiles of a graph's tensors, for indices up to `reach`."""

    def __init__(self, reach: int) -> None:
        self.reach = reach
        self.distances = torch.arange(-reach, reach + 1)
        self._known: dict[Node, Profile | None] = {}

    def of(self, node: Node) -> Profile | None:
        if node not in self._known:
            value = constant(node)
            profile = self._derive(node) if value is None else self._tabulate(value)
            self._known[node] = profile and self._settle(profile, node)
        return self._known[node]

    def _settle(self, profile: Profile, node: Node) -> Profile:
        """Forget axes of size 1, which may later be broadcast, and give the table the node's type."""
        plus, minus = (axis if axis and shape(node)[axis] != 1 else None for axis in profile[1:])
        table = profile.table.to(val(node).dtype)
        if minus is None and plus is not None and (table[self.reach :] == table[-1]).all():  # no index is negative
            plus = None
        if plus is None and minus is None:
            return Profile(table.flatten()[table.numel() // 2].reshape([1] if shape(node) else []))
        return Profile(table.flip(0), minus) if plus is None else Profile(table, plus, minus)

    def _tabulate(self, value: Tensor) -> Profile | None:
        axes = range(-value.ndim, 0)
        varying = [axis for axis in axes if not torch.equal(value, value.narrow(axis, 0, 1).expand_as(value))]
        core = value[tuple(slice(None) if axis in varying else 0 for axis in axes)]
        if not varying:
            return Profile(core)
        if len(varying) == 1 and core.dtype != torch.bool and (core.diff() == core[1] - core[0]).all():
            return Profile(core[0] + self.distances * (core[1] - core[0]), *varying)
        if len(varying) == 2 and torch.equal(core[1:, 1:], core[:-1, :-1]):
            diagonals = torch.cat((core[0, 1:].flip(0), core[:, 0]))
            return Profile(diagonals[(self.distances + core.shape[1] - 1).clamp(0, len(diagonals) - 1)], *varying)
        return None

    def _derive(self, node: Node) -> Profile | None:
        if may_change(node):
            return None
        if (filled := fill_value(node)) is not None:
            return Profile(torch.tensor(filled, dtype=val(node).dtype))
        if is_op(node, aten.arange):
            start, step = (number(arguments(node).get(name, x)) for name, x in (("start", 0), ("step", 1)))
            return None if start is None or step is None else Profile(start + step * self.distances, -1)
        if is_pointwise(node) or is_op(node, *_ELEMENTWISE):
            return self._pointwise(node)
        copies = is_op(node, *_COPIES) or (is_op(node, aten.repeat) and _broadcasts(node))
        if not copies and not is_op(node, RESHAPE, PERMUTE, SLICE, aten.select, aten.index, aten.tril, aten.triu):
            return None
        if (x := self.of(source(node))) is None:
            return None
        if is_op(node, aten.tril, aten.triu):
            table, diagonal = x.along(-2, -1), number(arguments(node)["diagonal"])
            if table is None or diagonal is None or not self._within_reach(diagonal):
                return None
            kept = self.distances >= -diagonal if is_op(node, aten.tril) else self.distances <= -diagonal
            return Profile(torch.where(kept, table, torch.zeros_like(table)), -2, -1)
        if x.is_uniform or copies:
            return x
        moves = moved_axes(node)
        return Profile(x.table, *(moves[axis] for axis in x[1:])) if moves.keys() >= set(x[1:]) else None

    def _within_reach(self, offset: float) -> bool:
        """An offset past the horizon may be a threshold that the table does not cross."""
        return self.reach < HORIZON or not HORIZON <= abs(offset) < 2**29

    def _pointwise(self, node: Node) -> Profile | None:
        operands = {x: self.of(x) for x in node.all_input_nodes if is_tensor(x)}
        sizes = {x: number(x) for x in node.all_input_nodes if x not in operands}
        known = {x: profile for x, profile in operands.items() if profile is not None}
        if len(known) < len(operands) or None in sizes.values():
            return None
        if not all(self._within_reach(x) for x in node.args if isinstance(x, int)):
            return None
        varying = [profile for profile in known.values() if not profile.is_uniform]
        axes = varying[0][1:] if varying else (None, None)
        tables = {x: profile.along(*axes) for x, profile in known.items()}
        if any(table is None for table in tables.values()):
            # With a(i) = a(0) + step * i and b likewise, a(i) - b(j) = a(i - j) - b(0).
            sign = 1 if is_op(node, *_OF_A_DIFFERENCE) else -1 if is_op(node, aten.add) else 0
            if not sign or node.kwargs or not (step := varying[0].step) or varying[1].step != sign * step:
                return None
            (first, a), (second, b) = known.items()
            tables, axes = {first: a.table, second: b.table[self.reach, None]}, (a.plus, b.plus)
        values: dict[Node, Any] = {**sizes, **tables}
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return Profile(node.target(*args, **kwargs), *axes)  # type: ignore[operator]


def _broadcasts(node: Node) -> bool:
    """Whether only axes of size 1 have grown."""
    return all(old in (1, new) for old, new in zip(shape(source(node))[::-1], shape(node)[::-1], strict=False))


def moved_axes(node: Node) -> dict[int | None, int | None]:
    """Where a view puts each axis of its source on which it keeps the indices."""
    before, after = shape(source(node)), shape(node)
    old = new = list(range(-len(before), 0))
    if is_op(node, PERMUTE):
        old = [axis - len(before) for axis in arguments(node)["dims"]]
    elif is_op(node, RESHAPE):
        old, new = ([axis for axis in range(-len(sizes), 0) if sizes[axis] != 1] for sizes in (before, after))
        if [before[axis] for axis in old] != [after[axis] for axis in new]:
            old = new = []
    elif is_op(node, SLICE):
        _, axis, start, _, step = arguments(node).values()
        if number(start or 0) != 0 or step != 1:
            old = new = [other for other in old if other != old[axis]]
    elif is_op(node, aten.select):
        old, new = [other for other in old if other != old[arguments(node)["dim"]]], new[1:]
    else:
        old = new = []
    return {None: None, **dict(zip(old, new, strict=True))}
