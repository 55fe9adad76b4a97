"""A part of a recipe's tensor, as a recipe that reads only that part of the checkpoint."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from autodeploy.custom_ops.collectives import rank_part, spans_of
from autodeploy.weights.recipes import Derived, Random, Recipe

aten = torch.ops.aten
_ELEMENTWISE = (aten.clone.default, aten.contiguous.default, aten.to.dtype, aten._to_copy.default, aten.alias.default)


def for_rank(value: Any, rank: int) -> Any:
    """A recipe with each `rank_part` in it replaced by slices for `rank`."""
    if isinstance(value, tuple):
        return tuple(for_rank(item, rank) for item in value)
    if not isinstance(value, Derived):
        return value
    if value.op is not rank_part:
        return dataclasses.replace(value, args=for_rank(value.args, rank))
    whole, axis, table, _ = value.args
    whole = for_rank(whole, rank)
    return _joined([narrow(whole, axis, *span) for span in spans_of(table, rank)], axis)


def narrow(recipe: Recipe, axis: int, start: int, end: int) -> Recipe:
    """Indices `start` to `end` along `axis`. The slice moves in past every join, which would read all its pieces."""
    if (start, end) == (0, recipe.shape[axis]):
        return recipe
    shape = _resized(recipe.shape, axis, end - start)
    if isinstance(recipe, Random) and len(shape) == 3 and axis == 0:
        return dataclasses.replace(recipe, shape=shape, seed=recipe.seed + start)
    if isinstance(recipe, Derived) and recipe.item is None and (args := _narrow_inputs(recipe, axis, start, end)):
        return dataclasses.replace(recipe, shape=shape, args=args)
    return Derived(shape, recipe.dtype, aten.slice.Tensor, (recipe, axis, start, end, 1))


def _narrow_inputs(recipe: Derived, axis: int, start: int, end: int) -> tuple[Any, ...] | None:
    """Arguments with which the recipe's op gives only the slice, if it is an op that allows that."""
    op, rank, (first, *rest) = recipe.op, len(recipe.shape), recipe.args
    if op in _ELEMENTWISE or op is aten.zeros_like.default:
        return narrow(first, axis, start, end), *rest
    if recipe.kwargs:
        return None
    if op in (aten.cat.default, aten.stack.default):
        along = rest[0] % rank if rest else 0
        if op is aten.stack.default and along == axis:
            return first[start:end], along
        if along != axis:
            own = axis - (op is aten.stack.default and along < axis)
            return tuple(narrow(piece, own, start, end) for piece in first), along
        pieces = []
        for piece in first:
            if max(start, 0) < min(end, size := piece.shape[axis]):
                pieces.append(narrow(piece, axis, max(start, 0), min(end, size)))
            start, end = start - size, end - size
        return tuple(pieces), along
    if op is aten.permute.default:
        return narrow(first, rest[0][axis] % rank, start, end), *rest
    if op is aten.transpose.int:
        a, b = (dim % rank for dim in rest)
        return narrow(first, {a: b, b: a}.get(axis, axis), start, end), *rest
    if op is aten.slice.Tensor and len(rest) == 4:
        along, *bounds = rest
        if along % rank != axis:
            return narrow(first, axis, start, end), *rest
        kept = range(first.shape[axis])[slice(*bounds)][start:end]
        return narrow(first, axis, kept[0], kept[-1] + 1), axis, 0, kept[-1] + 1 - kept[0], kept.step
    return None


def transposed(recipe: Recipe) -> Recipe:
    """With its last two axes swapped."""
    *stack, height, width = recipe.shape
    return Derived((*stack, width, height), recipe.dtype, aten.transpose.int, (recipe, -2, -1))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _joined(pieces: Sequence[Recipe], axis: int) -> Recipe:
    if len(pieces) == 1:
        return pieces[0]
    shape = _resized(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return Derived(shape, pieces[0].dtype, aten.cat.default, (tuple(pieces), axis))
