"""Applies a rule (a pattern, checks and a replacement) everywhere in a graph, and records what happened."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.transforms.graph import (
    Builder,
    is_static,
    is_tensor,
    module_of,
    op_name,
    shape,
    substitute,
    val,
    writes,
)
from autodeploy.transforms.pattern import Binding, fits
from autodeploy.transforms.report import Report, Site


class Miss(Exception):
    """Raised by a rule to leave a candidate as it is. The message is the reason that the report gives."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Miss(reason)


class Match:
    """One place where a pattern fits. `match["x"]` is a capture, and `match.emit(op, *args)` inserts a call."""

    def __init__(self, root: Node, binding: Binding) -> None:
        self.root = root
        self.captures = binding.captures
        self.emit = Builder(root)
        self._replaced = {root, *binding.nodes}
        self._skipped = set(binding.skipped)

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    def get(self, name: str, default: Any = None) -> Any:
        """A capture that only some alternatives of the pattern make."""
        return self.captures.get(name, default)

    @property
    def nodes(self) -> list[Node]:
        return sorted(self._replaced | self._skipped)

    def claim(self, nodes: Iterable[Node]) -> None:
        """Add nodes that the rule found by itself to those that it replaces."""
        self._replaced.update(nodes)

    def look_through(self, nodes: Iterable[Node]) -> None:
        """Add nodes that the replacement bypasses, but that may stay for other users."""
        self._skipped.update(nodes)

    def require_precision(self, dtype: torch.dtype) -> None:
        """Miss if the region rounds to fewer bits than `dtype` has, which its replacement would not do."""
        for node in self.nodes:
            if is_tensor(node) and val(node).is_floating_point() and not is_static(node):
                require(val(node).element_size() >= dtype.itemsize, f"it rounds to {val(node).dtype} on the way")

    def _require_self_contained(self, writers: list[Node]) -> None:
        nodes = self.nodes
        kept = set(self.emit.made)
        inside = {*nodes, *kept}
        for node in reversed(nodes):
            outsider = next((user for user in node.users if user not in inside), None)
            if outsider is None or node is self.root or is_static(node):
                continue
            require(node not in self._replaced, f"its inner value `{node.name}` is also used by `{outsider.name}`")
            inside.remove(node)  # a shared cast or view stays, and then needs its own input
        for writer in writers:
            require(not nodes[0] < writer < self.root, f"`{writer.name}` writes to memory in the middle of it")


def code_line(node: Node) -> str:
    words = [*map(str, node.args), *(f"{name}={value}" for name, value in node.kwargs.items())]
    return f"{node.name} = {op_name(node)}({', '.join(words)})"


def record_match(new: Node, before: Iterable[str], made: list[Node]) -> Site:
    """The report's entry for a replacement."""
    made = [node for node in made if not node._erased]
    return Site(module_of(new), new.name, before=tuple(before), after=tuple(map(code_line, made)))


def rewrite(gm: GraphModule, pattern: Any, rule: Callable[[Match], Node | None]) -> Report:
    """Replace each fit of `pattern` with the node that `rule` returns, of the same shape and dtype.

    A rule raises `Miss` to decline with a reason, and returns None for what is no candidate at all. Later nodes are
    tried first, so the longest spelling wins. A region whose inner values are used elsewhere is a miss.
    """
    writers = [node for node in gm.graph.nodes if writes(node)]
    matches: list[Site] = []
    misses: list[tuple[Site, set[Node]]] = []
    accounted: set[Node] = set()
    for root in reversed(list(gm.graph.nodes)):
        if root._erased or root.op != "call_function":
            continue
        first_miss = None
        for binding in fits(pattern, root):
            match = Match(root, binding)
            try:
                if (new := rule(match)) is not None:
                    match._require_self_contained(writers)
                    accounted |= match._replaced
                    matches.append(_replace(match, new))
                    break
            except Miss as miss:
                site = Site(module_of(root), root.name, str(miss), tuple(map(code_line, match.nodes)))
                first_miss = first_miss or (site, match._replaced)
            for node in reversed(match.emit.made):
                gm.graph.erase_node(node)
        else:
            misses += [first_miss] if first_miss else []

    reported = []
    for site, nodes in misses:  # a shorter spelling of a region that was already reported adds nothing
        if accounted.isdisjoint(nodes):
            reported.append(site)
        accounted |= nodes
    return Report(matches=matches[::-1], misses=reported[::-1])


def _replace(match: Match, new: Node) -> Site:
    root = match.root
    if is_tensor(root):
        old_type, new_type = ((shape(node), val(node).dtype) for node in (root, new))
        assert old_type == new_type, f"the replacement of `{root.name}` is {new_type}, not {old_type}"
    before = [code_line(node) for node in match.nodes]
    substitute(root, new)
    return record_match(new, before, match.emit.made)
