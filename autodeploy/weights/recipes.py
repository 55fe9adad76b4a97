"""Recipes: plain, hashable data that says how a tensor derives from a checkpoint."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from autodeploy.custom_ops.quantised import FP8, Kind

LEAST_GROUP = 8
"""The kernels take groups, and rows of 4-bit codes, of any multiple of this many columns."""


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
    """Normal values, the same for the same `seed` on the same kind of device. Each matrix of a stack adds 1 to it."""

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


@dataclass(frozen=True)
class Form:
    """What rows must have in common to share one `QuantisedMatrix`."""

    kind: Kind
    group: int | None = None
    """None is a whole row."""
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    order: str | None = None
    """Names the order of the columns, if those of a group are not neighbours."""
    rounds_inputs: bool = False


Layout = Literal["float", "rows", "gptq", "gptq_v2", "awq"]


@dataclass(frozen=True)
class Quantised(Recipe):
    """The values of a quantised (outputs, inputs) matrix, or of a stack of them."""

    form: Form
    layout: Layout
    """How the tensors below are arranged. With `float`, `codes` are plain values that are yet to be quantised."""
    codes: Recipe
    scales: Recipe | None = None
    zeros: Recipe | None = None
    groups: Recipe | None = None
    """The group of each column."""
    block: int = 1
    """Neighbouring rows that share their scales."""


@dataclass(frozen=True)
class Rows:
    """`range(start, stop, step)` of one matrix of `source`, from `column` on."""

    source: Recipe
    matrix: int
    start: int
    stop: int
    step: int = 1
    column: int = 0

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.step))


@dataclass(frozen=True)
class Packed(Recipe):
    """A `QuantisedMatrix`, which stands in for a tensor of `shape`. `rows` fill it in order."""

    form: Form
    rows: tuple[Rows, ...]

    @property
    def num_columns(self) -> int:
        """More than its inputs, if those are some of an act-order matrix's: each group's share is then padded."""
        source, width, size = self.rows[0].source, self.shape[-1], self.form.group
        if not self.form.order or width == source.shape[-1]:
            return width
        assert isinstance(source, Quantised) and source.form.group and size
        return (width + math.ceil(source.shape[-1] / source.form.group) * (size - 1)) // size * size

    def parts(self) -> dict[str, Recipe]:
        """The shape and dtype of each of its tensors."""
        outputs, width, form = self.shape[:-1], self.num_columns, self.form
        by_group = (*outputs, -(-width // (form.group or width)))
        codes = Recipe(self.shape, FP8) if form.kind == "fp8" else Recipe((*outputs, width // 2), torch.uint8)
        parts = {"codes": codes, "scales": Recipe(by_group, form.scale_dtype)}
        parts |= {"zeros": Recipe(by_group, torch.uint8)} if form.has_zeros else {}
        return parts | ({"order": Recipe((*outputs[:-1], width), torch.int64)} if form.order else {})

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts().values())


def as_stored(name: str, recipe: Recipe) -> tuple[Recipe, dict[str, Recipe]]:
    """`recipe` for a process that is sent a loaded model's weights, and by key the plain tensors to send it."""
    if not isinstance(recipe, Packed):
        return Stored(recipe.shape, recipe.dtype, name), {name: recipe}
    keys: dict[Any, str] = {rows.source: f"{name}.{number}" for number, rows in enumerate(recipe.rows)}
    sent = {source: replace(source, codes=Stored(source.shape, source.dtype, key)) for source, key in keys.items()}
    rows = tuple(replace(rows, source=sent[rows.source]) for rows in recipe.rows)
    return replace(recipe, rows=rows), {key: source.codes for source, key in keys.items()}


def derive(result: torch.Tensor, op: Any, args: Any, kwargs: dict[str, Any], item: int | None = None) -> Derived:
    """The recipe for a call whose (fake or meta) result is `result`."""

    def freeze(value: Any) -> Any:
        return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value

    return Derived(tuple(map(int, result.shape)), result.dtype, op, freeze(args), freeze(list(kwargs.items())), item)
