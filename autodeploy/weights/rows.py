"""Follows the rows of quantised matrices through the joins, slices and transposes of a recipe."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.weights.recipes import Derived, Quantised, Recipe, Rows
from autodeploy.weights.slicing import transposed

aten = torch.ops.aten
_COPIES = (aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.alias, aten.detach)
_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
_ROW_BITS = 32
_CHUNK_VALUES = 1 << 24  # bounds the temporaries of each thread that loads


class Untraceable(Exception):
    """The recipe does more than pick rows and one run of columns. The message says what."""


def quantised_in(value: Any) -> Iterator[Quantised]:
    if isinstance(value, Quantised):
        yield value
    for item in value.args if isinstance(value, Derived) else value if isinstance(value, tuple) else ():
        yield from quantised_in(item)


def rows_of(recipe: Recipe) -> list[Rows]:
    """Where each row along the last axis comes from, in order. A source is `Quantised`, or holds nothing that is."""
    try:
        return _rows_of(recipe)
    except Untraceable:
        return _rows_of(_turned(recipe))


def _rows_of(recipe: Recipe) -> list[Rows]:
    tracer = _Tracer()
    traced = tracer.trace(recipe)
    if traced.axis != len(recipe.shape) - 1:
        raise Untraceable("is quantised along its other axis")
    ids, rows = traced.ids.flatten().numpy(), []
    for run in _even_runs(ids):
        source, matrix, column = tracer.sources[int(run[0]) >> _ROW_BITS]
        start, last = (int(number) % (1 << _ROW_BITS) for number in (run[0], run[-1]))
        rows.append(Rows(source, matrix, start, last + 1, int(run[1] - run[0]) if len(run) > 1 else 1, column))
    return rows


def _turned(value: Any) -> Any:
    """The same values, from FP8 matrices that are read along their other axis. Their scales cover blocks of both."""
    if isinstance(value, tuple):
        return tuple(map(_turned, value))
    if isinstance(value, Derived):
        return dataclasses.replace(value, args=_turned(value.args))
    if not isinstance(value, Quantised) or (value.form.kind, value.layout) != ("fp8", "rows") or not value.scales:
        return value
    (height, width), codes = value.shape[-2:], transposed(value.codes)
    scales = transposed(value.scales) if len(value.scales.shape) > 1 else value.scales
    form = dataclasses.replace(value.form, group=None if value.block == height else value.block)
    return transposed(Quantised(codes.shape, value.dtype, form, "rows", codes, scales, block=value.form.group or width))


def in_chunks(rows: Iterable[Rows]) -> Iterator[tuple[int, Rows]]:
    """`rows` in pieces of bounded size, each with the number of rows before it."""
    first = 0
    for run in rows:
        stride = max(_CHUNK_VALUES // (run.source.shape[-1] * run.step), 1) * run.step
        for start in range(run.start, run.stop, stride):
            yield first, (chunk := dataclasses.replace(run, start=start, stop=min(start + stride, run.stop)))
            first += len(chunk)


def _even_runs(ids: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of one source's rows that rise in equal steps."""
    for own in np.split(ids, np.flatnonzero((np.diff(ids >> _ROW_BITS) != 0) | (np.diff(ids) <= 0)) + 1):
        while len(own):
            steps = np.diff(own)
            uneven = np.flatnonzero(steps != steps[:1])
            run, own = np.split(own, [uneven[0] + 1 if len(uneven) else len(own)])
            yield run


class _Traced(NamedTuple):
    ids: Tensor
    """Shaped as the value, but for a size of 1 along `axis`: the number of a source, then of its row."""
    axis: int
    """That of the columns."""


class _Tracer:
    def __init__(self) -> None:
        self.sources: list[tuple[Recipe, int, int]] = []
        """A recipe, one of its matrices, and the first column."""

    def trace(self, recipe: Recipe) -> _Traced:
        if not isinstance(recipe, Derived) or not any(quantised_in(recipe)):
            *stack, height, _ = (1, *recipe.shape)
            numbers = self._add((recipe, matrix, 0) for matrix in range(math.prod(stack)))
            return _Traced((numbers[:, None] + torch.arange(height)).view(*recipe.shape[:-1], 1), len(recipe.shape) - 1)
        op, first = recipe.op.overloadpacket, recipe.args[0]
        if op in (aten.cat, aten.stack):
            return self._join(recipe)
        if op in _COPIES and recipe.dtype.is_floating_point and recipe.dtype.itemsize >= first.dtype.itemsize:
            return self.trace(first)
        if op in _RESHAPES and recipe.dtype == first.dtype:
            return self._reshape(self.trace(first), first.shape, recipe.shape)
        if recipe.op.is_view and recipe.dtype == first.dtype and op is not aten.as_strided:
            return self._view(recipe)
        raise Untraceable(f"passes through `{op.__name__}`")

    def _add(self, sources: Iterable[tuple[Recipe, int, int]]) -> Tensor:
        before = len(self.sources)
        self.sources += sources
        return torch.arange(before, len(self.sources)) << _ROW_BITS

    def _join(self, recipe: Derived) -> _Traced:
        pieces, *rest = recipe.args
        along = (rest[0] if rest else dict(recipe.kwargs).get("dim", 0)) % len(recipe.shape)
        traced, stacks = list(map(self.trace, pieces)), recipe.op.overloadpacket is aten.stack
        axis = traced[0].axis
        if any(piece.axis != axis for piece in traced) or (along == axis and not stacks and len(traced) > 1):
            raise Untraceable("is joined along its inputs")
        return _Traced(recipe.op([piece.ids for piece in traced], along), axis + (stacks and along <= axis))

    def _reshape(self, traced: _Traced, old: tuple[int, ...], new: tuple[int, ...]) -> _Traced:
        before = itertools.accumulate(new, lambda a, b: a * b, initial=1)
        place = (math.prod(old[: traced.axis]), old[traced.axis])
        if place not in (places := list(zip(before, new, strict=False))):
            raise Untraceable("is reshaped across its inputs")
        axis = places.index(place)
        return _Traced(traced.ids.reshape(*new[:axis], 1, *new[axis + 1 :]), axis)

    def _view(self, recipe: Derived) -> _Traced:
        """Take the same view of the rows' and of the columns' numbers, each expanded at no cost."""
        inner, *rest = recipe.args
        ids, axis = self.trace(inner)
        columns = torch.arange(inner.shape[axis]).view(-1, *[1] * (ids.ndim - 1 - axis))
        views = (recipe.op(x.expand(inner.shape), *rest, **dict(recipe.kwargs)) for x in (ids, columns))
        ids, columns = (view if recipe.item is None else view[recipe.item] for view in views)
        varying = [axis for axis, size in enumerate(columns.shape) if size > 1 and columns.stride(axis)]
        if len(varying) != 1 or columns.stride(varying[0]) != 1:
            raise Untraceable("has inputs that are picked in steps")
        ids = ids.narrow(varying[0], 0, 1)
        if shift := int(columns.storage_offset()):
            old, places = (ids >> _ROW_BITS).unique(return_inverse=True)
            moved = [
                (source, matrix, column + shift) for source, matrix, column in (self.sources[n] for n in old.tolist())
            ]
            ids = self._add(moved)[places] + ids % (1 << _ROW_BITS)
        return _Traced(ids, varying[0])
