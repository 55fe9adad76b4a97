"""Presents a quantised checkpoint as a plain one: each set of codes, scales and zero points is one weight's recipe."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from autodeploy.custom_ops.quantised import FP8
from autodeploy.errors import ModelLoadError, UnsupportedModelError
from autodeploy.frontend.schemes import SUPPORTED, Quantisation, Scheme, quantisation_of
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.recipes import Quantised, Random, Recipe, Stored
from autodeploy.weights.slicing import transposed

_FP8_SCALES = ("_scale", "_scale_inv", "_weight_scale")
_SIGNS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "pre_quant_scale", "_proj_blocks")
"""Endings of keys that no plain checkpoint has."""
_HARMLESS = {
    *("bias", "weight_shape", "input_scale", "input_zero_point", "activation_scale", "output_scale"),
    *("act_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "k_bias", "v_bias"),
}
"""What else a quantised layer may hold. Calibrated scales and offsets are for rounding, which we do in our own way."""


def dequantising_recipes(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, Recipe], set[str]]:
    """By the key that each quantised weight would have if it were plain; and the keys that they use up."""
    quantisation, reader, recipes = quantisation_of(model.config), _Reader(checkpoint, model.dtype), {}
    prefix = f"{model.base_model_prefix}."
    inputs_first = {path.removeprefix(prefix) for path, module in model.named_modules() if isinstance(module, Conv1D)}
    as_linear = quantisation and quantisation.method in ("gptq", "awq", "modelopt")  # they turn a Conv1D round
    for key in checkpoint if quantisation else ():
        assert quantisation
        if found := reader.read(key, quantisation):
            name, recipe = found
            flips = as_linear and key.rpartition(".")[0].removeprefix(prefix) in inputs_first
            recipes[name] = transposed(recipe) if flips else recipe
    own, layers = model.state_dict(), {key.removesuffix(".weight") for key in recipes}
    for key in sorted(checkpoint.keys() - reader.used - own.keys()):
        layer, _, leaf = key.rpartition(".")
        scales_activation = quantisation and leaf == "scales"  # as AWQ does in a few families
        is_attached = leaf == "weight" and layer.rpartition(".")[0] in layers  # an adapter or a rotation
        if key.endswith(_SIGNS) or scales_activation or is_attached or (layer in layers and leaf not in _HARMLESS):
            what = (
                f"is no part of {quantisation.method}" if quantisation else "has no quantization_config to explain it"
            )
            raise UnsupportedModelError(
                f"This checkpoint is quantised in an unknown way: its tensor {key} {what}. Use one in {SUPPORTED}."
            )
    if quantisation and not recipes:
        raise ModelLoadError(
            f"The config says that this checkpoint is quantised ({quantisation.method}), but none of its tensors is. "
            "If they are plain, set model_kwargs={'quantization_config': None}."
        )
    return recipes, reader.used | (checkpoint.keys() & recipes.keys())


class _Reader:
    """Checks each tensor's dtype and shape against what the config implies."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self.used: set[str] = set()

    def read(self, key: str, quantisation: Quantisation) -> tuple[str, Recipe] | None:
        """If `key` holds codes, the weight's plain key and its recipe."""
        (layer, _, leaf), self._method = key.rpartition("."), quantisation.method
        tensor = self._checkpoint[key]
        is_fp8 = tensor.dtype == FP8 and tensor.ndim > 1 and "scale" not in leaf and "zero_point" not in leaf
        if not is_fp8 and leaf not in ("qweight", "weight_packed") and not leaf.endswith("_blocks"):
            return None
        scheme = quantisation.found(layer)
        kind = scheme and (scheme.form.kind, scheme.layout == "rows")
        if scheme and kind == ("fp8", True) and is_fp8:
            return key, self._fp8(key, scheme)
        if scheme and kind == ("int4", False) and leaf == "qweight":
            return f"{layer}.weight", self._by_columns(layer, scheme)
        if scheme and kind == ("int4", True) and leaf == "weight_packed":
            return f"{layer}.weight", self._by_rows(layer, scheme)
        if scheme and kind == ("mxfp4", True) and leaf.endswith("_blocks"):
            return key.removesuffix("_blocks"), transposed(self._mxfp4(key, scheme))
        raise self._odd(key)

    def _odd(self, key: str) -> UnsupportedModelError:
        tensor = self._checkpoint[key]
        return UnsupportedModelError(
            f"This checkpoint is quantised in an unknown variant of {self._method}: its config does not account for "
            f"the tensor {key}, which is {tensor.dtype} of shape {tuple(tensor.shape)}."
        )

    def _take(self, key: str, dtype: torch.dtype | None, *shape: int | None) -> Stored:
        """A `dtype` of None is any of 16 or 32 bits. A size of None is any."""
        if (tensor := self._checkpoint.get(key)) is None:
            raise ModelLoadError(f"The checkpoint has no tensor {key}. Check its config, or download it again.")
        fits = tensor.ndim == len(shape) and all(
            size in (None, own) for size, own in zip(shape, tensor.shape, strict=True)
        )
        wide = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
        if not fits or not (tensor.dtype == dtype if dtype else wide):
            raise self._odd(key)
        self.used.add(key)
        return Stored(tuple(tensor.shape), tensor.dtype, key)

    def _fp8(self, key: str, scheme: Scheme) -> Quantised:
        scale_key = next((key + x for x in _FP8_SCALES if key + x in self._checkpoint), key + _FP8_SCALES[0])
        codes = self._take(key, FP8, *self._checkpoint[key].shape[-3:])
        (*stack, height, width), scale = codes.shape, self._checkpoint.get(scale_key, torch.ones(()))
        scales = self._take(
            scale_key, torch.float8_e8m0fnu if scale.dtype == torch.float8_e8m0fnu else None, *scale.shape
        )
        grid = tuple(scale.shape)
        if scale.numel() == 1 or scale.ndim == 1:  # one for all, or one for each index of the first axis
            grid = (scale.numel(), *[1] * (len(codes.shape) - 1))
        if len(grid) != len(codes.shape) or grid[:-2] not in (tuple(stack), (1,) * len(stack)):
            raise self._odd(scale_key)
        sides = []
        for size, count, stated in zip((height, width), grid[-2:], (scheme.block, scheme.form.group), strict=True):
            if not (fitting := [side for side in (size, 1, stated) if side and math.ceil(size / side) == count]):
                raise self._odd(scale_key)
            sides.append(fitting[0])
        form = dataclasses.replace(scheme.form, group=None if sides[1] == width else sides[1])
        scales = dataclasses.replace(scales, dtype=torch.float32)
        return Quantised(codes.shape, self._dtype, form, "rows", codes, scales, block=sides[0])

    def _by_columns(self, layer: str, scheme: Scheme) -> Quantised:
        """GPTQ and AWQ store (inputs, outputs), with eight inputs or eight outputs in a word."""
        codes = self._take(f"{layer}.qweight", torch.int32, None, None)
        a, b = codes.shape
        height, width = (8 * b, a) if scheme.layout == "awq" else (b, 8 * a)
        count = math.ceil(width / (scheme.form.group or width))
        scales = self._take(f"{layer}.scales", None, count, height)
        zeros = self._take(f"{layer}.qzeros", torch.int32, count, math.ceil(height / 8))
        return self._int4((height, width), scheme, codes, scales, zeros, f"{layer}.g_idx")

    def _by_rows(self, layer: str, scheme: Scheme) -> Quantised:
        self._take(key := f"{layer}.weight_shape", getattr(self._checkpoint.get(key), "dtype", None), 2)
        height, width = map(int, self._checkpoint[key])
        codes = self._take(f"{layer}.weight_packed", torch.int32, height, math.ceil(width / 8))
        count, zeros = math.ceil(width / (scheme.form.group or width)), None
        scales = self._take(f"{layer}.weight_scale", None, height, count)
        if scheme.form.has_zeros:
            zeros = self._take(f"{layer}.weight_zero_point", torch.int32, math.ceil(height / 8), count)
        if width % 2:
            raise self._odd(codes.key)
        return self._int4((height, width), scheme, codes, scales, zeros, f"{layer}.weight_g_idx")

    def _int4(
        self, shape: tuple[int, int], scheme: Scheme, codes: Stored, scales: Stored, zeros: Stored | None, key: str
    ) -> Quantised:
        groups, order = None, None
        if key in self._checkpoint:
            numbers = self._checkpoint[key]
            groups = self._take(key, torch.int64 if numbers.dtype == torch.int64 else torch.int32, shape[1])
            if bool((numbers == -1).all()):  # compressed-tensors' placeholder
                groups = None
            elif bool((numbers.diff() < 0).any()):
                order = hashlib.sha256(numbers.int().numpy().tobytes()).hexdigest()[:16]
        elif scheme.form.order:
            self._take(key, torch.int32, shape[1])
        form = dataclasses.replace(scheme.form, scale_dtype=scales.dtype, order=order)
        return Quantised(shape, self._dtype, form, scheme.layout, codes, scales, zeros, groups)

    def _mxfp4(self, key: str, scheme: Scheme) -> Quantised:
        codes = self._take(key, torch.uint8, None, None, None, 16)
        scales = self._take(key.removesuffix("_blocks") + "_scales", torch.uint8, *codes.shape[:3])
        return Quantised((*codes.shape[:2], 32 * codes.shape[2]), self._dtype, scheme.form, "rows", codes, scales)


def product_weights(model: Any) -> Iterator[tuple[str, nn.Module, str]]:
    """The path, module and parameter name of each linear layer and stack of experts, but for the head."""
    head = model.get_output_embeddings()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_linear = isinstance(module, nn.Linear | Conv1D) and name == "weight" and module is not head
            if is_linear or (parameter.ndim == 3 and not hasattr(module, "kernel_size") and min(parameter.shape) > 1):
                yield path, module, name


def quantise_random(
    model: Any, recipes: dict[str, Recipe], quantisation: Quantisation, key_of: Callable[[str], str]
) -> None:
    """Quantise the random weights that the config says a checkpoint has quantised.

    Its lists may name a module as the model does, or as a checkpoint does: by `key_of` its weight.
    """
    for path, module, name in product_weights(model):
        plain = recipes[f"{path}.{name}"]
        assert isinstance(plain, Random)
        # A checkpoint has a module for each projection of each expert.
        names = [path] if name == "weight" else [path, f"{path}.0.{name.removeprefix('gate_')}"]
        if (scheme := quantisation.planned(*names, key_of(f"{path}.{name}").rpartition(".")[0])) is None:
            continue
        flips = _has_inputs_first(module)
        shape = transposed(plain).shape if flips else plain.shape
        if shape[-1] % 2 == 0:
            recipe = Quantised(shape, plain.dtype, scheme.form, "float", dataclasses.replace(plain, shape=shape))
            recipes[f"{path}.{name}"] = transposed(recipe) if flips else recipe


def _has_inputs_first(module: nn.Module) -> bool:
    up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    if isinstance(up, torch.Tensor) and isinstance(down, torch.Tensor):
        return up.shape[-1] == 2 * down.shape[-2] and up.shape[-2] == down.shape[-1]
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
