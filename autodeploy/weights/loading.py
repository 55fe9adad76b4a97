"""Follows recipes. Each checkpoint tensor is copied straight into its place in the final one."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.quantised import QuantisedMatrix
from autodeploy.errors import ModelLoadError
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.columns import cut_run, cut_scattered, scattered
from autodeploy.weights.layouts import column_order, quantise, unpack
from autodeploy.weights.recipes import Constant, Derived, Packed, Quantised, Random, Recipe, Rows, Stored
from autodeploy.weights.rows import in_chunks, rows_of
from autodeploy.weights.slicing import narrow

aten = torch.ops.aten
_SELECTING = (aten.slice.Tensor, aten.select.int, aten.permute.default, aten.transpose.int, aten.reshape.default)
_GPU_READERS = 8  # page faults on the mapped file, not the bus, limit one thread


def load_weights(
    recipes: Mapping[str, Recipe], checkpoint: Checkpoint, constants: Mapping[str, Tensor], device: torch.device
) -> dict[str, Any]:
    """A fresh, contiguous tensor for each recipe, or a `QuantisedMatrix` for a `Packed` one. Equal ones share."""
    with loading_weights(recipes, checkpoint, constants, device) as (weights, wait):
        wait(lambda count: None)
    return weights


@contextmanager
def loading_weights(
    recipes: Mapping[str, Recipe], checkpoint: Checkpoint, constants: Mapping[str, Tensor], device: torch.device
) -> Iterator[tuple[dict[str, Any], Callable[[Callable[[int], None]], None]]]:
    """The weights, and `wait(on_bytes)`. Until that returns, floats and codes hold anything, but no index does."""
    cook, futures = _Cook(checkpoint, constants, device), []  # type: ignore[var-annotated]
    pool = ThreadPoolExecutor(_GPU_READERS if device.type == "cuda" else 1, "autodeploy-load")
    tensors = {one: cook.allocate(one) for one in dict.fromkeys(recipes.values())}
    weights = {name: tensors[recipe] for name, recipe in recipes.items()}

    def wait(on_bytes: Callable[[int], None]) -> None:
        for future in futures:
            on_bytes(future.result())
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def submit(chosen: list[Recipe]) -> None:
        for recipe in chosen:  # popped, so that the caller can drop a weight
            futures.extend(pool.submit(*job) for job in cook.jobs(tensors.pop(recipe), recipe))

    try:
        submit([recipe for recipe in tensors if not recipe.dtype.is_floating_point])
        wait(lambda count: None)
        submit(list(tensors))
        yield weights, wait
    finally:
        pool.shutdown(cancel_futures=True)


def _pieces(out: Tensor, recipe: Recipe) -> Iterator[tuple[Tensor, Recipe]]:
    """Undo joins and permutes on the destination, so that they need no temporary."""
    if not isinstance(recipe, Derived) or recipe.kwargs or recipe.dtype != out.dtype:
        yield out, recipe
    elif recipe.op in (aten.cat.default, aten.stack.default):
        parts, axis = recipe.args[0], recipe.args[1] if len(recipe.args) > 1 else 0
        places = (
            out.unbind(axis) if recipe.op is aten.stack.default else out.split([p.shape[axis] for p in parts], axis)
        )
        for place, part in zip(places, parts, strict=True):
            yield from _pieces(place, part)
    elif recipe.op is aten.permute.default:
        inner, order = recipe.args[0], [axis % out.ndim for axis in recipe.args[1]]
        yield from _pieces(out.permute([order.index(axis) for axis in range(out.ndim)]), inner)
    elif recipe.op is aten.slice.Tensor and recipe.shape == recipe.args[0].shape:
        yield from _pieces(out, recipe.args[0])
    else:
        yield out, recipe


def _viewed(recipe: Recipe) -> Recipe:
    return _viewed(recipe.args[0]) if isinstance(recipe, Derived) and recipe.op in _SELECTING else recipe


class _Cook:
    def __init__(self, checkpoint: Checkpoint, constants: Mapping[str, Tensor], device: torch.device) -> None:
        self._checkpoint, self._constants, self._device = checkpoint, constants, device

    def allocate(self, recipe: Recipe) -> Any:
        if not isinstance(recipe, Packed):
            return torch.empty(recipe.shape, dtype=recipe.dtype, device=self._device)
        form, parts = recipe.form, {name: self.allocate(part) for name, part in recipe.parts().items()}
        if form.order:
            by_matrix = {first // recipe.shape[-2]: rows for first, rows in in_chunks(recipe.rows)}
            orders = [scattered(recipe, rows, self._value).order for rows in by_matrix.values()]
            parts["order"].copy_(torch.stack(orders).view_as(parts["order"]))
        return QuantisedMatrix(
            form.kind, group=form.group or recipe.shape[-1], rounds_inputs=form.rounds_inputs, **parts
        )

    def jobs(self, out: Any, recipe: Recipe) -> Iterator[tuple[Any, ...]]:
        """Calls that fill `out`, in any order. Each returns the bytes that it wrote."""
        if isinstance(recipe, Packed):
            yield from ((self._fill_rows, out, recipe, *piece) for piece in in_chunks(recipe.rows))
        else:
            yield from ((self.fill, *piece) for piece in _pieces(out, recipe))

    @torch.inference_mode()
    def _fill_rows(self, out: QuantisedMatrix, recipe: Packed, first: int, rows: Rows) -> int:
        if out.order is None:
            matrix = cut_run(self._quantised(rows), rows.column, recipe.shape[-1], out.group)
        else:
            matrix = cut_scattered(self._quantised(rows), scattered(recipe, rows, self._value), out.group)
        written = 0
        for name in ("codes", "scales", "zeros"):
            if (part := getattr(out, name)) is not None:
                written += part.flatten(0, -2)[first : first + len(rows)].copy_(getattr(matrix, name)).nbytes
        return written

    def _quantised(self, rows: Rows) -> QuantisedMatrix:
        """`rows`, with all their columns, on the device."""
        source = rows.source
        assert isinstance(source, Quantised)
        if source.layout != "float":
            return unpack(source, rows, self._value, self._device)
        plain = narrow(source.codes, 0, rows.matrix, rows.matrix + 1) if len(source.shape) == 3 else source.codes
        plain = narrow(plain, len(plain.shape) - 2, rows.start, rows.stop)
        values = self.allocate(plain)
        for piece in _pieces(values, plain):
            self.fill(*piece)
        order = column_order(source, self._value).to(self._device) if source.form.order else None
        return dataclasses.replace(quantise(values.flatten(0, -2)[:: rows.step], source.form), order=order)

    def _dequantised(self, recipe: Quantised) -> Tensor:
        out = self.allocate(recipe).flatten(0, -2)
        for first, rows in in_chunks(rows_of(recipe)):
            matrix, place = self._quantised(rows), out[first : first + len(rows)]
            place[:, slice(None) if matrix.order is None else matrix.order] = matrix.values().to(out.dtype)
        return out.view(recipe.shape)

    @torch.inference_mode()  # the caller may have made `out` in it
    def fill(self, out: Tensor, recipe: Recipe) -> int:
        value = self._value(recipe, convert=False)
        narrows = value.is_floating_point() and value.dtype != out.dtype == torch.float16
        # A conversion or a scatter is far faster on the device than on the way to it.
        out.copy_(value if value.dtype == out.dtype and out.is_contiguous() else value.to(out.device))
        if narrows and bool((out.isinf() & value.to(out.device).isfinite()).any()):
            name = getattr(_viewed(recipe), "key", "A weight")
            raise ModelLoadError(f"{name} has values beyond the range of float16. Use dtype bfloat16 or float32.")
        return out.nbytes

    def _stored(self, recipe: Stored) -> Tensor:
        tensor = self._checkpoint.get(recipe.key)
        if tensor is None or tensor.shape != recipe.shape:
            raise ModelLoadError(
                f"The checkpoint has no tensor {recipe.key} of shape {recipe.shape}. Download it again."
            )
        return tensor.detach()

    def _value(self, recipe: Any, convert: bool = True) -> Any:
        """A slice of a stored tensor is taken before it is converted, or converting would read all of the tensor."""
        if convert and isinstance(recipe, Recipe):
            return self._value(recipe, convert=False).to(recipe.dtype)
        if isinstance(recipe, tuple):
            return [self._value(item) for item in recipe]
        if isinstance(recipe, Stored):
            return self._stored(recipe)
        if isinstance(recipe, Constant):
            return self._constants[recipe.name]
        if isinstance(recipe, Random):
            generator, values = torch.Generator(self._device), self.allocate(recipe)
            for seed, part in enumerate(values if values.ndim == 3 else [values], recipe.seed):
                part.normal_(recipe.mean, recipe.std, generator=generator.manual_seed(seed))
            return values
        if isinstance(recipe, Quantised):
            return self._dequantised(recipe)
        if not isinstance(recipe, Derived):
            return recipe
        if recipe.op in _SELECTING:
            return recipe.op(self._value(recipe.args[0], convert=False), *recipe.args[1:], **dict(recipe.kwargs))
        args, kwargs = self._value(recipe.args), {name: self._value(value) for name, value in recipe.kwargs}
        if not recipe.op.is_view:  # arithmetic runs on the CPU, where the model's constants are
            args, kwargs = torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        result = recipe.op(*args, **kwargs)
        return result if recipe.item is None else result[recipe.item]
