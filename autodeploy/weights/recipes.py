"""Recipes: plain, hashable data that says how a tensor derives from a checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Recipe:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Stored(Recipe):
    """A checkpoint tensor, converted to `dtype`."""

    key: str


@dataclass(frozen=True)
class Constant(Recipe):
    """A tensor that the model's own code computed. It is kept with the compiled model."""

    name: str


@dataclass(frozen=True)
class Random(Recipe):
    """Normal values, the same for the same `seed` on the same kind of device."""

    seed: int
    mean: float
    std: float


@dataclass(frozen=True)
class Derived(Recipe):
    """`op(*args, **kwargs)`, or its result number `item`. Arguments hold recipes, plain values and tuples of those."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    item: int | None = None


def derive(result: torch.Tensor, op: Any, args: Any, kwargs: dict[str, Any], item: int | None = None) -> Derived:
    """The recipe for a call whose (fake or meta) result is `result`."""

    def freeze(value: Any) -> Any:
        return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value

    return Derived(tuple(map(int, result.shape)), result.dtype, op, freeze(args), freeze(list(kwargs.items())), item)
