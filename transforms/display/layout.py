"""Places boxes in rows, top to bottom, with few crossings and straight edges: Sugiyama's method."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from autodeploy.transforms.display.boxes import Box

_GAP = 12.0
_ORDER_SWEEPS = 6
_ORDER_EFFORT = 6000  # slots times fresh starts
_PLACE_SWEEPS = 40
_CENTRING = 0.85  # or one layer would spread to the left of its input and the next to the right


@dataclass(eq=False)
class Slot:
    """A place in a row: for a box, or for an edge that passes on its way down."""

    box: Box | None
    row: int
    width: float = 0.0
    x: float = 0.0
    """Of its centre."""
    above: list["Slot"] = field(default_factory=list)
    below: list["Slot"] = field(default_factory=list)


def lay_out(boxes: list[Box], width_of: Callable[[Box], float]) -> list[list[Slot]]:
    """The rows, each from left to right. The leftmost edge is at 0, and no row holds boxes of two sections."""
    rows = _slots(boxes, _ranks(boxes), width_of)
    _order(rows)
    _place(rows)
    left = min(slot.x - slot.width / 2 for row in rows for slot in row)
    for slot in itertools.chain(*rows):
        slot.x -= left
    return rows


def _ranks(boxes: list[Box]) -> dict[Box, int]:
    ranks: dict[Box, int] = {}
    children = defaultdict(list)
    for _, group in itertools.groupby(boxes, lambda box: box.section):
        top, section = max(ranks.values(), default=-1) + 1, list(group)
        for box in section:
            ranks[box] = max([top, *(ranks[parent] + 1 for parent in box.parents)])
            for parent in box.parents:
                children[parent].append(box)
        bottom = max(ranks[box] for box in section)
        for box in reversed(section):  # what starts a short branch moves down to where it is used
            if len(box.parents) <= 1 and all(parent.section < box.section for parent in box.parents):
                ranks[box] = min([bottom, *(ranks[child] - 1 for child in children[box])])
    return ranks


def _slots(boxes: list[Box], ranks: dict[Box, int], width_of: Callable[[Box], float]) -> list[list[Slot]]:
    rows: list[list[Slot]] = [[] for _ in range(max(ranks.values()) + 1)]
    trunks: dict[Box, list[Slot]] = {}  # all the edges from a box share one line, for as far as each goes

    def link(upper: Slot, lower: Slot) -> None:
        upper.below.append(lower)
        lower.above.append(upper)

    for box in boxes:
        rows[ranks[box]].append(slot := Slot(box, ranks[box], width_of(box)))
        trunks[box] = [slot]
        for parent in box.parents:
            trunk = trunks[parent]
            for row in range(trunk[-1].row + 1, slot.row):
                rows[row].append(passing := Slot(None, row))
                link(trunk[-1], passing)
                trunk.append(passing)
            link(trunk[slot.row - 1 - ranks[parent]], slot)
    return rows


def _order(rows: list[list[Slot]]) -> None:
    """Sort each row by its neighbours' places, from several shuffles, and keep the order with the fewest crossings."""
    best, fewest, shuffler = [list(row) for row in rows], _crossings(rows), random.Random(0)
    for sweep in range(_ORDER_SWEEPS * max(_ORDER_EFFORT // sum(map(len, rows)), 1)):
        if not fewest:
            break
        for row in rows if sweep and sweep % _ORDER_SWEEPS == 0 else ():
            shuffler.shuffle(row)
        downward = (sweep + sweep // _ORDER_SWEEPS) % 2 == 0
        for fixed, row in itertools.pairwise(rows if downward else rows[::-1]):
            _sort_by_neighbours(row, fixed, downward)
        if (count := _crossings(rows)) < fewest:
            best, fewest = [list(row) for row in rows], count
    rows[:] = best


def _sort_by_neighbours(row: list[Slot], fixed: list[Slot], downward: bool) -> None:
    """A slot with no neighbour in `fixed` keeps its place."""
    places = {slot: index for index, slot in enumerate(fixed)}
    neighbours = {slot: [places[x] for x in (slot.above if downward else slot.below)] for slot in row}
    moved = iter(sorted((x for x in row if neighbours[x]), key=lambda slot: statistics.fmean(neighbours[slot])))
    row[:] = [next(moved) if neighbours[slot] else slot for slot in row]


def _crossings(rows: list[list[Slot]]) -> int:
    places = {slot: index for row in rows for index, slot in enumerate(row)}
    between = ([(places[slot], places[lower]) for slot in row for lower in slot.below] for row in rows)
    return sum((a - c) * (b - d) < 0 for edges in between for (a, b), (c, d) in itertools.combinations(edges, 2))


def _columns(rows: list[list[Slot]]) -> dict[Slot, Slot]:
    """For each slot, the top of the column that it lines up with: a long edge, or boxes with no branch between."""
    tops = {slot: slot for row in rows for slot in row}
    places = {slot: index for row in rows for index, slot in enumerate(row)}
    for row in rows:
        links = [(upper, lower) for upper in row for lower in upper.below]
        passing = [(upper, lower) for upper, lower in links if not upper.box and not lower.box]
        single = [(upper, lower) for upper, lower in links if len(upper.below) == len(lower.above) == 1]
        chosen: list[tuple[int, int]] = []
        for upper, lower in passing + [link for link in single if link[0].box and link[1].box]:
            if all((places[upper] - a) * (places[lower] - b) > 0 for a, b in chosen):  # columns cannot cross
                chosen.append((places[upper], places[lower]))
                tops[lower] = tops[upper]
    return tops


def _place(rows: list[list[Slot]]) -> None:
    """Move each column towards its neighbours, then part those that overlap, until they settle."""
    import networkx as nx  # here, so that compiling a model does not wait for it

    tops = _columns(rows)
    left_of = nx.DiGraph()
    left_of.add_nodes_from(tops.values())
    for a, b in (pair for row in rows for pair in itertools.pairwise(row)):
        known = left_of.get_edge_data(tops[a], tops[b], {"gap": 0})["gap"]
        left_of.add_edge(tops[a], tops[b], gap=max(known, (a.width + b.width) / 2 + _GAP))
    order = list(nx.topological_sort(left_of))
    neighbours = {top: [top] for top in order}
    for slot, top in tops.items():
        neighbours[top] += [tops[other] for other in (*slot.above, *slot.below) if tops[other] is not top]

    x = dict.fromkeys(order, 0.0)
    for _ in range(_PLACE_SWEEPS):
        right = {top: _CENTRING * statistics.fmean([x[other] for other in neighbours[top]]) for top in order}
        left = dict(right)
        for a, b in zip(order, reversed(order), strict=True):
            right[a] = max([right[a], *(right[other] + edge["gap"] for other, edge in left_of.pred[a].items())])
            left[b] = min([left[b], *(left[other] - edge["gap"] for other, edge in left_of.succ[b].items())])
        x = {top: (left[top] + right[top]) / 2 for top in order}  # both keep the gaps, so their mean does
    for slot, top in tops.items():
        slot.x = x[top]
