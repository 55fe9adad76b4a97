"""Recognises a bias on the scores that each head learned for each bucket of distances from query to key."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.transforms.distances import moved_axes
from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    RESHAPE,
    Builder,
    args_of,
    aten,
    is_op,
    is_static,
    shape,
    source,
    val,
)
from autodeploy.transforms.masks import Causality
from autodeploy.transforms.rewrite import require

_MAX_REACH = 4096


class _LookUp(NamedTuple):
    weight: Node
    """(buckets, heads)"""
    buckets: Tensor
    """For each `query - key`, with 0 in the middle."""


class Buckets:
    """Layers that share their bias get the same nodes, which then merge."""

    def __init__(self, causality: Causality) -> None:
        self._causality = causality
        self._constants: dict[tuple[int, ...], Node] = {}

    def of(self, bias: Node, q: Node) -> _LookUp | None:
        """What the (1, heads, queries, keys) `bias` looks up, if that is all that it does."""
        if shape(bias)[-3:] != (shape(q)[2], shape(q)[1], shape(q)[1]) or set(shape(bias)[:-3]) - {1}:
            return None
        axes: list = [-3, -2, -1] if shape(q)[2] > 1 else [None, -2, -1]
        while is_op(bias, RESHAPE, PERMUTE, CAST):
            if not is_op(bias, CAST):
                earlier = {new: old for old, new in moved_axes(bias).items()}
                axes = [earlier.get(axis, 0) for axis in axes]
            elif val(bias).dtype not in (torch.float32, torch.float64):
                return None
            bias = source(bias)
        if not is_op(bias, aten.embedding) or not is_static(source(bias)) or axes[0] not in (-1, None) or 0 in axes:
            return None
        weight, index = args_of(bias)[:2]
        buckets = self._causality.by_offset(index, q, (axes[1] + 1, axes[2] + 1))
        return None if buckets is None else _LookUp(weight, buckets)

    def offset_bias(self, emit: Builder, bias: Node, q: Node) -> Node:
        """As `encoder_attention` takes it."""
        weight, buckets = self.of(bias, q)  # type: ignore[misc]
        middle = len(buckets) // 2
        reach = max(_reach(buckets[middle:]), _reach(buckets[: middle + 1].flip(0)))
        return self._rows(emit, weight, buckets[middle - reach : middle + reach + 1])

    def distance_bias(self, emit: Builder, bias: Node, q: Node, positions: Node) -> Node:
        """As `attention` takes it, with 0 for distant keys: a softmax ignores what is added to a whole row."""
        weight, buckets = self.of(bias, q)  # type: ignore[misc]
        buckets = buckets[len(buckets) // 2 :]
        extent = max(_reach(buckets), 1)
        table = emit(aten.sub.Tensor, *(self._rows(emit, weight, part) for part in (buckets[:extent], buckets[-1:])))
        each = emit(aten.embedding.default, emit.reshape(table, (1, -1)), emit(aten.zeros_like.default, positions))
        return emit.reshape(each, (*shape(q)[:3], extent))

    def _rows(self, emit: Builder, weight: Node, buckets: Tensor) -> Node:
        """(heads, buckets), in float32."""
        if (key := tuple(buckets.tolist())) not in self._constants:
            self._constants[key] = emit.constant(buckets.clone())
        emit.hoist(self._constants[key])
        rows = emit(aten.embedding.default, weight, self._constants[key])
        return emit.permute(emit.cast(rows, torch.float32), (1, 0))


def _reach(buckets: Tensor) -> int:
    """The distance from which the bucket stays the same."""
    reach = len(buckets) - int((buckets == buckets[-1]).flip(0).cumprod(0).sum())
    require(reach <= _MAX_REACH, f"its position bias still changes at a distance of {_MAX_REACH}")
    return reach
