"""Attention masks: shows that one is causal or a sliding window, or else builds the op's `mask` argument."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from autodeploy.transforms.distances import HORIZON, Profiles
from autodeploy.transforms.graph import Builder, aten, val
from autodeploy.transforms.rewrite import require

HIDDEN = -4e3
"""A score this low counts as hidden. It admits -1e4, and the lowest float16 after a scale of 1/16."""
_ABSORBING = -1e30  # adding any real score to a number this low leaves it as it is


class Term(NamedTuple):
    """One edit of the scores. `add` adds `number * tensor`; `times` multiplies them by `tensor`; `floor` raises them to
    `number`; the others put `number` where the boolean `tensor` is true (`hide`) or false (`keep`)."""

    kind: Literal["add", "times", "hide", "keep", "floor"]
    tensor: Any
    number: float


def _apply(call: Callable[..., Any], scores: Any, lowest: float, terms: Sequence[Term]) -> Any:
    """`call` either runs an op or emits it."""
    for kind, tensor, number in terms:
        number = number if number >= lowest else -math.inf
        if kind == "add":
            scores = call(aten.add.Tensor, scores, tensor, alpha=number)
        elif kind == "times":
            scores = call(aten.mul.Tensor, scores, tensor)
        elif kind == "hide":
            scores = call(aten.where.ScalarSelf, tensor, number, scores)
        elif kind == "keep":
            scores = call(aten.where.ScalarOther, tensor, scores, number)
        else:
            scores = call(aten.clamp_min.default, scores, number)
    return scores


def _upper_bound(size: Any) -> int:
    if not isinstance(size, int):
        return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, HORIZON))
    return size


class Causality:
    """Classifies the masks of one graph. Layers mostly share theirs, so each is evaluated once."""

    def __init__(self) -> None:
        self._profiles = functools.cache(Profiles)
        self._classify = functools.cache(self._evaluate)

    def options(self, terms: Sequence[Term], axes: tuple[int, int], q: Node, k: Node) -> dict[str, Any] | None:
        """The `causal` and `window` that equal `terms`, if any do. `axes` are the scores' queries and keys."""
        if not terms:
            return {"causal": False}
        queries, keys = (val(x).shape[1] for x in (q, k))
        options = self._classify(tuple(terms), axes, max(map(_upper_bound, (queries, keys))))
        # Past the last key, a window leaves a query with nothing to see.
        return None if options and options.get("window") and str(queries) != str(keys) else options

    def by_distance(self, x: Node, q: Node) -> torch.Tensor | None:
        """The elements of the (..., queries, keys) `x` at each distance from 0 up, if they depend on nothing else."""
        table = self.by_offset(x, q, (-2, -1))
        return None if table is None else table[len(table) // 2 :]

    def by_offset(self, x: Node, q: Node, axes: tuple[int, int]) -> torch.Tensor | None:
        """Likewise at each `query - key`, with 0 in the middle. `axes` are those of the queries and keys."""
        reach = _upper_bound(val(q).shape[1])
        table = (profile := self._profiles(reach).of(x)) and profile.along(*axes)
        return None if table is None else table.expand(2 * reach + 1)[1:-1]

    def _evaluate(self, terms: tuple[Term, ...], axes: tuple[int, int], reach: int) -> dict[str, Any] | None:
        profiles, tabulated = self._profiles(reach), []
        for term in terms:
            table = term.tensor and (profile := profiles.of(term.tensor)) and profile.along(*axes)
            if table is None and term.tensor is not None:
                return None
            tabulated.append(term._replace(tensor=table))
        distances = profiles.distances[1:-1]
        zeros = torch.zeros(2 * reach + 1, dtype=torch.float64)
        bias = _apply(lambda op, *args, **kwargs: op(*args, **kwargs), zeros, -math.inf, tabulated)[1:-1]
        visible = bias == 0
        for gain in (term.tensor.expand_as(zeros)[1:-1] for term in tabulated if term.kind == "times"):
            if not (gain == visible).all():
                return None
        if visible.all():
            return {"causal": False}
        seen = int(visible.sum())
        if not seen or not torch.equal(visible, (distances >= 0) & (distances < seen)):
            return None
        return {"causal": True, "window": seen if seen < reach else None} if (bias[~visible] <= HIDDEN).all() else None


def emit_mask(emit: Builder, terms: Sequence[Term], q: Node) -> tuple[Node, Node]:
    """The op's `mask` for `terms`, whose tensors have four axes, and the queries to use with it."""
    require(all(term.kind != "times" for term in terms), "it scales each key's score")
    (kind, tensor, number), alone = terms[0], len(terms) == 1
    if alone and kind == "add" and number == 1 and val(tensor).is_floating_point():
        return tensor, q
    if alone and kind in ("keep", "hide") and number == -math.inf:
        return tensor if kind == "keep" else emit(aten.logical_not.default, tensor), q
    floors = (term.number for term in terms if term.kind == "floor")
    require(all(floor <= _ABSORBING for floor in floors), "it clamps scores that its mask has lowered")
    dtype = torch.promote_types(val(q).dtype, torch.float32)
    zero = emit(aten.zeros.default, [1, 1, 1, 1], dtype=dtype, device=val(q).device)
    mask = _apply(emit, zero, torch.finfo(dtype).min, terms)
    fills = [term for term in terms if term.kind in ("keep", "hide")]
    if any(term.number > _ABSORBING for term in fills):
        # A query with every score overwritten attends evenly. The op adds instead, so that query must be zero.
        kept = _apply(emit, zero, 0, [term._replace(number=-math.inf) for term in fills])
        q = zero_blind_queries(emit, q, kept)
    return mask, q


def zero_blind_queries(emit: Builder, x: Node, mask: Node) -> Node:
    """`x`, which is (batch, queries, heads, size), with zeros for the queries from which `mask` hides every key."""
    visible = mask if val(mask).dtype == torch.bool else emit(aten.ne.Scalar, mask, -math.inf)
    sees = emit.permute(emit(aten.any.dim, visible, -1, True), (0, 2, 1, 3))
    return emit(aten.where.ScalarOther, sees, x, 0.0)
