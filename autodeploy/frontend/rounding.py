"""Makes a transformers model round to FP8 where an engine does, as a measure of how far that moves its results."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.pytorch_utils import Conv1D

from autodeploy.custom_ops.quantised import FP8, FP8_MAX
from autodeploy.custom_ops.rounding import round_to_fp8
from autodeploy.frontend.quantised import product_weights
from autodeploy.transforms.quantise import is_narrow
from autodeploy.weights.recipes import Recipe
from autodeploy.weights.rows import quantised_in

_PRODUCTS = ("linear", "addmm", "matmul", "__matmul__", "mm", "bmm")


class _RoundedProducts(torch.overrides.TorchFunctionMode):
    def __init__(self, weights_too: bool) -> None:
        super().__init__()
        self._weights_too = weights_too

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _PRODUCTS:
            first = int(name == "addmm")
            x, weight = args[first : first + 2]
            if self._weights_too:
                weight = round_to_fp8(weight) if name == "linear" else round_to_fp8(weight.mT).mT
            args = (*args[:first], round_to_fp8(x), weight, *args[first + 2 :])
        return func(*args, **(kwargs or {}))


def round_products(model: nn.Module, recipes: dict[str, Recipe], on_loading: bool) -> None:
    """Round the inputs of the products whose `recipes` say so. With `on_loading`, plain ones round both operands."""

    def rounded(forward: Callable[..., Any], weights_too: bool, *args: Any, **kwargs: Any) -> Any:
        with _RoundedProducts(weights_too):
            return forward(*args, **kwargs)

    modules: dict[nn.Module, bool] = {}
    for path, module, name in product_weights(model):
        sizes = getattr(module, name).shape[-2:]
        if sources := list(quantised_in(recipes.get(f"{path}.{name}"))):
            modules |= {module: False} if sources[0].form.rounds_inputs else {}
        elif on_loading and not (name == "weight" and is_narrow(*sizes[:: -1 if isinstance(module, Conv1D) else 1])):
            modules[module] = True
    for module, weights_too in modules.items():
        module.forward = functools.partial(rounded, module.forward, weights_too)


class _RoundedCache(DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = (x.clamp(-FP8_MAX, FP8_MAX).to(FP8).to(x.dtype) for x in (keys, values))
        return super().update(*rounded, *args, **kwargs)


def round_cache(model: Any) -> None:
    """Give each call a new cache, which rounds keys and values. Those of an encoder's results are rounded too."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version

    def with_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        cache: Any = _RoundedCache(config=model.config)
        if model.config.is_encoder_decoder:
            cache = EncoderDecoderCache(cache, _RoundedCache())
        return args, kwargs | {name: cache, "use_cache": True}

    model.register_forward_pre_hook(with_cache, with_kwargs=True)
