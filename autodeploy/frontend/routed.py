"""Lets export through two ways of running experts that branch on the routing. `match_moe` then checks the whole."""

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autodeploy import custom_ops as ops
from autodeploy.errors import UnsupportedModelError
from autodeploy.frontend.edits import is_foreign


class EveryExpert(torch.overrides.TorchFunctionMode):
    """Makes `for expert in (counts > 0).nonzero()` visit all experts. Each picks its own tokens, which may be none."""

    def __init__(self) -> None:
        super().__init__()
        self._hits: Any = None
        self._picks = self._choices = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "nonzero" and args[0] is self._hits and not (kwargs or {}).get("as_tuple"):
            return self._visit(min(len(args[0]), self._choices or len(args[0])))  # a spare class is never chosen
        self._picks += name in ("where", "nonzero") and len(args) == 1
        result = func(*args, **(kwargs or {}))
        if name == "topk":
            self._choices = size if isinstance(size := args[0].shape[-1], int) else 0
        if name in ("greater", "gt", "__gt__") and isinstance(args[-1], int) and args[-1] == 0:
            counts = result.ndim == 1 and isinstance(result.shape[0], int) and not args[0].is_floating_point()
            self._hits = result if counts else None
        return result

    def _visit(self, count: int) -> Iterator[np.ndarray]:
        before = self._picks
        yield from np.arange(count)[:, None]
        if self._picks == before:
            raise UnsupportedModelError(
                "Cannot compile this model: a loop in it depends on which experts a batch uses."
            )


def _stack_of(module: nn.Module) -> str | None:
    """The name of the weight, if that is all that the module has and its forward takes two arguments."""
    own = dict(module.named_parameters())
    if len(own) != 1 or next(module.children(), None) is not None or is_foreign(module.forward):
        return None
    ((name, weight),) = own.items()
    return name if weight.ndim == 3 and len(inspect.signature(module.forward).parameters) == 2 else None


def _inputs_come_first(module: nn.Module, name: str) -> bool | None:
    """If the module multiplies consecutive groups of rows by its matrices, which way round these are. Else None."""
    small, generator = copy.copy(module), torch.Generator().manual_seed(0)
    counts = torch.randint(3, (len(getattr(module, name)),), generator=generator)
    weight, rows = (torch.randn(size, generator=generator) for size in ((len(counts), 4, 4), (int(counts.sum()), 4)))
    small._parameters = {name: nn.Parameter(weight, False)}
    for sizes in (counts, counts.tolist()):
        try:
            result = small.forward(rows, sizes)
        except Exception:  # it takes something else
            continue
        for first in (True, False):
            expected = (rows[:, None] @ (weight if first else weight.mT).repeat_interleave(counts, 0))[:, 0]
            if (
                isinstance(result, Tensor)
                and result.shape == rows.shape
                and torch.allclose(result, expected, atol=1e-5)
            ):
                return first
    return None


def _grouped_product(weight_of: Any, inputs_first: bool, rows: Tensor, sizes: Any) -> Tensor:
    if not isinstance(sizes, Tensor):
        sizes = torch.stack([torch.scalar_tensor(size, dtype=torch.long) for size in sizes])
    experts = torch.repeat_interleave(sizes.long(), output_size=rows.shape[0])
    return ops.expert_linear(rows, experts[:, None], weight_of().mT if inputs_first else weight_of())[:, 0]


@contextmanager
def grouped_products(model: nn.Module) -> Iterator[None]:
    """Put `expert_linear` in place of each module that proves to be a product of rows in groups of given sizes."""
    replaced = []
    for module in model.modules():
        if (name := _stack_of(module)) and (first := _inputs_come_first(module, name)) is not None:
            module.forward = functools.partial(_grouped_product, functools.partial(getattr, module, name), first)
            replaced.append(module)
    try:
        yield
    finally:
        for module in replaced:
            del module.forward
