"""Works backwards from what each rank needs of a region's result to what it must compute of every node before.

A node is split only if all its readers want parts of the same axis. Otherwise every rank computes it whole and its
readers slice it, so the result is right whatever shares were asked for.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from autodeploy.transforms.graph import args_of, aten, is_op, is_static, op_name, shape
from autodeploy.transforms.rewrite import Miss, require
from autodeploy.transforms.sharding.plan import Cut, Part, Plan, Shares
from autodeploy.transforms.sharding.rules import Read, extent, rule_for, start_of_run


class _Want(NamedTuple):
    reader: Node
    axis: int
    shares: Shares


class Demand:
    """The cuts of one region, which join the plan only if its planner accepts them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._wants: dict[Node, list[_Want]] = defaultdict(list)
        self._pending: list[Node] = []
        self.cuts: dict[Node, Cut] = {}
        self.obstacles: list[str] = []
        """Why each node that was wanted in parts is computed whole."""

    def read(self, node: Node, reads: dict[Node, Read], shares: Shares) -> Cut:
        """Have each rank read only what its share calls for. Returns the node's cut."""
        wanted = {x: [read.indices(share) for share in shares] for x, read in reads.items()}
        require(all(len(share) for own in wanted.values() for share in own), "has an input that only some ranks read")
        for x, own in wanted.items():
            if x not in self._wants:
                bisect.insort(self._pending, x)
            self._wants[x].append(_Want(node, reads[x].axis, own))
        return self.cuts.setdefault(node, Cut())

    def compute(self, node: Node, axis: int, shares: Shares) -> Shares:
        """Have each rank compute at least its share of `node`. Returns what it does compute."""
        require(node.name not in self._plan.cuts and node not in self.cuts, "is already split another way")
        rule = rule_for(node, axis)
        held = [rule.widen(share) for share in shares]
        copies = _copies(held, extent(node, axis)) if rule.across_ranks else ()
        cut = self.read(node, rule.reads, held)
        cut.axis, cut.sizes, cut.copies = axis, tuple(map(len, held)), copies
        cut.picks = start_of_run(node, axis) is not None
        return held

    def settle(self) -> None:
        while self._pending:
            node = self._pending.pop()
            try:
                held = None if is_static(node) else self._split(node)
            except Miss as miss:
                held = None
                self.obstacles.append(f"`{op_name(node)}` {miss}")
            for reader, axis, shares in self._wants[node]:
                has = held or [np.arange(extent(node, axis))] * len(shares)
                if any(len(own) != len(share) for own, share in zip(has, shares, strict=True)):
                    part = Part.of(axis, list(map(np.searchsorted, has, shares)), is_static(node))
                    self.cuts[reader].parts.setdefault(node.name, []).append(part)

    def accept(self) -> None:
        self._plan.cuts |= {node.name: cut for node, cut in self.cuts.items()}

    def _split(self, node: Node) -> Shares | None:
        wants, axis = self._wants[node], self._wants[node][0].axis
        require(all(want.axis == axis for want in wants), "is wanted in parts along two axes")
        if all(len(share) == extent(node, axis) for share in _union(wants)):
            return None
        readers = {want.reader for want in wants}
        others = [user for user in node.users if user not in readers and not _reads_other_size(user, axis)]
        for user in others:
            picks = start_of_run(user, axis) is not None and user.args[0] is node
            require(
                picks,
                f"is also read whole, by `{op_name(user)}`",
            )
        for user in others:  # such as the one KV head in a fused product
            self.compute(user, axis, [np.arange(extent(user, axis))] * self._plan.world_size)
        return self.compute(node, axis, _union(wants))


def _union(wants: list[_Want]) -> Shares:
    if len(wants) == 1:
        return wants[0].shares
    return [np.unique(np.concatenate(shares)) for shares in zip(*(want.shares for want in wants), strict=True)]


def _reads_other_size(user: Node, axis: int) -> bool:
    return is_op(user, aten.sym_size) and args_of(user)[1] % len(shape(args_of(user)[0])) != axis


def _copies(held: Shares, size: int) -> tuple[int, ...]:
    holders = np.bincount(np.concatenate(held), minlength=size)
    require(
        holders.all() and all(np.ptp(holders[share]) == 0 for share in held), "spans features that overlap unevenly"
    )
    return tuple(int(holders[share[0]]) for share in held)
