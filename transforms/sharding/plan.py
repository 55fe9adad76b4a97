"""A sharding plan: plain data that says what each rank computes of each node. Nodes are known by name."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from torch.fx import GraphModule, Node

from autodeploy.errors import OptionError
from autodeploy.transforms.graph import module_of
from autodeploy.transforms.report import Site
from autodeploy.transforms.rewrite import code_line
from autodeploy.validation import integer

Spans = tuple[tuple[int, int], ...]
Shares = Sequence[np.ndarray]
"""For each rank, ascending indices along one axis."""


class Part(NamedTuple):
    """What each rank reads of an input, as places among what that rank holds of it."""

    axis: int
    spans: tuple[Spans, ...]
    static: bool
    """Whether the input is a weight."""

    @staticmethod
    def of(axis: int, shares: Shares, static: bool) -> "Part":
        def spans(indices: np.ndarray) -> Spans:
            edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
            return tuple((int(indices[a]), int(indices[b - 1]) + 1) for a, b in itertools.pairwise(edges))

        return Part(axis, tuple(map(spans, shares)), static)

    def size(self, rank: int) -> int:
        return sum(end - start for start, end in self.spans[rank])


@dataclass
class Cut:
    """How one node changes. Each tuple has an entry for each rank."""

    parts: dict[str, list[Part]] = field(default_factory=dict)
    """By input."""
    axis: int | None = None
    """The axis of which a rank computes only `sizes`. None if it computes a term of a sum."""
    sizes: tuple[int, ...] = ()
    collective: Literal["all_reduce", "all_gather"] | None = None
    """What makes the result whole again."""
    picks: bool = False
    """Whether the node only picks indices along `axis`, so that its part of its input is its result."""
    adds_bias: tuple[bool, ...] = ()
    """Of a sum's terms, only some may include the bias."""
    copies: tuple[int, ...] = ()
    """For a norm across the ranks: how many of them hold the features that this one does."""


class Decision(NamedTuple):
    """One line of the plan, for people."""

    module: str
    node: str
    what: str
    how: str
    """Each rank's share, or why there is none."""
    split: bool = True


@dataclass
class Plan:
    world_size: int
    graph: int
    """The fingerprint of the graph that it is for."""
    unit: int = 1
    """Features are cut at its multiples, which quantised weights need."""
    cuts: dict[str, Cut] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)

    def decide(self, node: Node, what: str, how: str, split: bool = True, module: str | None = None) -> Site:
        module = module_of(node) if module is None else module
        self.decisions = [old for old in self.decisions if old.split or old.node != node.name]
        self.decisions.append(Decision(module, node.name, what, how, split))
        before = (code_line(node),)
        return Site(module, node.name, "", before, (f"{node.name} = {how}",)) if split else Site(module, node.name, how)

    def outline(self, rank: int) -> Hashable:
        """Equal for ranks whose graphs differ only in which slices of the weights they hold."""
        return tuple(
            (
                cut.sizes[rank : rank + 1],
                cut.copies[rank : rank + 1],
                *(x.size(rank) if x.static else x.spans[rank] for parts in cut.parts.values() for x in parts),
            )
            for cut in self.cuts.values()
        )


def fingerprint(gm: GraphModule) -> int:
    return hash(tuple((node.name, node.target, *(x.name for x in node.all_input_nodes)) for node in gm.graph.nodes))


def plan_of(gm: GraphModule, world_size: int) -> Plan:
    """The graph's plan so far."""
    fresh = Plan(integer("world_size", world_size, 1), fingerprint(gm), gm.meta.get("feature_unit", 1))
    plan = gm.meta.setdefault("sharding", fresh)
    if plan.world_size != world_size:
        raise OptionError(f"This graph already has a plan for {plan.world_size} ranks, not {world_size}.")
    return plan


def divide(size: int, count: int, least: int = 1) -> list[np.ndarray]:
    """`range(size)` in `count` runs, which start on multiples of `least` if there are enough of those.

    They start on multiples that kernels like, where that costs little balance.
    """
    even = (unit for unit in (64, 8) if size % (unit * count) == 0)
    unit = next(itertools.chain(even, (unit for unit in (64, 8) if size >= 16 * unit * count)), 1)
    unit = max(unit, least) if size >= least * count else unit
    starts = [int(run[0]) * unit for run in np.array_split(np.arange(size // unit), count)]
    return [np.arange(start, end) for start, end in itertools.pairwise([*starts, size])]


def in_words(counts: Sequence[int], total: int, things: str) -> str:
    each = f"{counts[0]:,}" if len(set(counts)) == 1 else " / ".join(f"{count:,}" for count in counts)
    return f"{each} of {total:,} {things}"
