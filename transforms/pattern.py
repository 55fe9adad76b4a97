"""Patterns over graph nodes: alternatives, optional casts and views, and named captures.

    x = capture("x")
    swish = op(aten.mul, x, op(aten.sigmoid, x))

In a pattern's place, a plain value matches an equal one and a list matches item by item.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from torch.fx import Node

from autodeploy.transforms.graph import CAST, PERMUTE, RESHAPE, arguments, aten, is_op, parameters, source, val

_COMMUTATIVE = (aten.add, aten.mul, aten.maximum, aten.minimum)


@dataclass(frozen=True)
class Binding:
    """One way in which a pattern fits."""

    captures: dict[str, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    """The calls that the pattern spelled out."""
    skipped: tuple[Node, ...] = ()
    """The casts and views that it looked through."""


@dataclass(frozen=True)
class Pattern:
    """`fit(value, binding)` yields `binding`, extended, for each way in which `value` fits."""

    fit: Callable[[Any, Binding], Iterator[Binding]]

    def __or__(self, other: Any) -> "Pattern":
        return one_of(self, other)


def fits(pattern: Any, value: Any, so_far: Binding | None = None) -> Iterator[Binding]:
    """Every way in which `value` fits `pattern`, the preferred one first."""
    so_far = so_far or Binding()
    if isinstance(pattern, Pattern):
        yield from pattern.fit(value, so_far)
    elif isinstance(pattern, list | tuple):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            yield from _all_fit(pattern, value, so_far)
    elif pattern == value:
        yield so_far


def _all_fit(patterns: Sequence[Any], values: Sequence[Any], so_far: Binding) -> Iterator[Binding]:
    if not patterns:
        yield so_far
        return
    for binding in fits(patterns[0], values[0], so_far):
        yield from _all_fit(patterns[1:], values[1:], binding)


ANY = Pattern(lambda value, so_far: iter([so_far]))


def capture(name: str, pattern: Any = ANY, *, where: Callable[[Any], bool] | None = None) -> Pattern:
    """Names what fits `pattern` and passes `where`. A name used twice must be the same value both times."""

    def fit(value: Any, so_far: Binding) -> Iterator[Binding]:
        if so_far.captures.get(name, value) == value and (where is None or where(value)):
            yield from fits(pattern, value, Binding(so_far.captures | {name: value}, so_far.nodes, so_far.skipped))

    return Pattern(fit)


def one_of(*alternatives: Any) -> Pattern:
    return Pattern(lambda value, so_far: (b for pattern in alternatives for b in fits(pattern, value, so_far)))


def op(target: Any, *args: Any, **kwargs: Any) -> Pattern:
    """A call of `target`, or of any in a tuple. Operands of add and mul fit in either order.

    Arguments that the pattern leaves out must have their default values, unless `args` ends with `...`.
    """
    targets = target if isinstance(target, tuple) else (target,)
    open_ended = bool(args) and args[-1] is ...
    args = args[:-1] if open_ended else args

    def fit(node: Any, so_far: Binding) -> Iterator[Binding]:
        if not is_op(node, *targets):
            return
        if hasattr(node.target, "_schema"):
            given, defaults = arguments(node), parameters(node.target)
        else:
            given, defaults = {str(i): arg for i, arg in enumerate(node.args)} | dict(node.kwargs), {}
        names = [*list(given)[: len(args)], *kwargs]
        if len(names) < len(args) + len(kwargs) or not given.keys() >= set(names):
            return
        if not open_ended and any(given[name] != defaults.get(name) for name in given.keys() - names):
            return
        patterns, values = [*args, *kwargs.values()], [given[name] for name in names]
        so_far = Binding(so_far.captures, (*so_far.nodes, node), so_far.skipped)
        yield from _all_fit(patterns, values, so_far)
        if is_op(node, *_COMMUTATIVE) and len(args) == 2 and given.get("alpha", 1) == 1 and values[0] != values[1]:
            yield from _all_fit(patterns, [values[1], values[0], *values[2:]], so_far)

    return Pattern(fit)


def through(skippable: Callable[[Node], bool], pattern: Any) -> Pattern:
    """`pattern`, under any number of calls that pass `skippable`. It prefers to look through as many as it can."""

    def fit(value: Any, so_far: Binding) -> Iterator[Binding]:
        if isinstance(value, Node) and skippable(value):
            yield from fit(source(value), Binding(so_far.captures, so_far.nodes, (*so_far.skipped, value)))
        yield from fits(pattern, value, so_far)

    return Pattern(fit)


def is_float_cast(node: Node) -> bool:
    return is_op(node, CAST) and val(node).is_floating_point() and val(source(node)).is_floating_point()


def casts(pattern: Any) -> Pattern:
    """`pattern`, perhaps converted between floating-point types."""
    return through(is_float_cast, pattern)


def reshapes(pattern: Any) -> Pattern:
    """`pattern`, perhaps reshaped: the same elements in the same order."""
    return through(lambda node: is_op(node, RESHAPE), pattern)


def views(pattern: Any) -> Pattern:
    """`pattern`, perhaps reshaped, permuted or expanded. The rule must check that the layout is what it needs."""
    return through(lambda node: is_op(node, RESHAPE, PERMUTE, aten.expand), pattern)


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
