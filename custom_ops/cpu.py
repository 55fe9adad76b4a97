"""Weights laid out for a CPU's products. They stand in for tensors in `F.linear`, so the ops' references use them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.quantised import QuantisedMatrix, to_fp8

_HALF_TOP_EXPONENT = 15
_HALF_LEAST_STEP = 2.0**-24
_TILE_VALUES = 1 << 19
_FP8_IN_HALF = 0xBF80 - (1 << 16)  # the bits of a float16 that a code's sign, exponent and fraction land on
_FP4_IN_HALF = 0x8E00 - (1 << 16)


class PackedMatrix:
    """Few tokens are bound by reading the weight. One that came from a 16-bit checkpoint is therefore kept in 16 bits.

    Inputs, sums and results are float32 either way.
    """

    def __init__(self, weight: Tensor) -> None:
        self.shape, self._scale = weight.shape, _half_scale(weight)
        if self._scale is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        else:
            self._packed = torch.ops.quantized.linear_prepack_fp16(weight / self._scale, None)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._linear(*args) if function is F.linear and not kwargs else NotImplemented

    @staticmethod
    def _linear(x: Tensor, weight: "PackedMatrix", bias: Tensor | None = None) -> Tensor:
        if weight._scale is None:
            bias = None if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise.default(x, weight._packed, bias, "none", [], "")
        out = torch.ops.quantized.linear_dynamic_fp16.default(x, weight._packed).mul_(weight._scale)
        return out if bias is None else out.add_(bias)


class PackedStack(list[PackedMatrix]):
    def __init__(self, weights: Tensor) -> None:
        super().__init__(map(PackedMatrix, weights))
        self.shape = weights.shape


class TiledMatrix:
    """A quantised matrix, or a stack. Its products decode a few rows at a time, which stay in the processor's cache."""

    def __init__(self, matrix: QuantisedMatrix) -> None:
        self.shape, self._matrix = matrix.shape, matrix

    def __getitem__(self, expert: int) -> "TiledMatrix":
        return TiledMatrix(self._matrix[expert])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._linear(*args) if function is F.linear and not kwargs else NotImplemented

    @staticmethod
    def _linear(x: Tensor, weight: "TiledMatrix", bias: Tensor | None = None) -> Tensor:
        matrix, (height, width) = weight._matrix, weight.shape
        inputs = (x if matrix.order is None else x.index_select(-1, matrix.order)).float()
        if matrix.rounds_inputs:
            codes, scales = to_fp8(inputs)
            inputs = codes.float() * scales
        if matrix.kind != "fp8":
            inputs = torch.cat((inputs[..., ::2], inputs[..., 1::2]), -1)
        step, by_row = max(_TILE_VALUES // width, 1), matrix.scales.shape[1] == 1
        tiles = (matrix[start : start + step] for start in range(0, height, step))
        out = torch.cat([F.linear(inputs, _decoded(tile, not by_row)) for tile in tiles], -1)
        if by_row:
            out *= _scales(matrix)[:, 0]
        return (out if bias is None else out.add_(bias)).to(x.dtype)


def _decoded(matrix: QuantisedMatrix, scaled: bool) -> Tensor:
    """In float32. Of 4-bit columns, the even ones come first. torch's own conversion from FP8 is 20 times slower."""
    codes, halves = matrix.codes, 1 if matrix.kind == "fp8" else 2
    if matrix.kind == "int4":
        values = torch.cat((codes & 15, codes >> 4), -1).float()
    else:
        shift, mask = (7, _FP8_IN_HALF) if matrix.kind == "fp8" else (5, _FP4_IN_HALF)
        signed = (codes if matrix.kind == "fp8" else torch.cat((codes * 16, codes), -1)).view(torch.int8)
        values = signed.short().mul_(1 << shift).bitwise_and_(mask).view(torch.float16).float()
    columns, group = values.view(len(values), halves, -1), matrix.group // halves
    whole = columns.shape[-1] // group
    parts = (columns[..., : whole * group].unflatten(-1, (whole, group)), columns[..., None, whole * group :])
    for part, groups in zip(parts, (slice(whole), slice(whole, None)), strict=True):
        if part.numel() and matrix.kind == "int4":
            part.sub_(8 if matrix.zeros is None else matrix.zeros[:, None, groups, None].float())
        if part.numel() and scaled:
            part.mul_(_scales(matrix)[:, None, groups, None])
    return values


def _scales(matrix: QuantisedMatrix) -> Tensor:
    """For `_decoded`, which reads a small float's exponent with the bias of float16's."""
    scales = matrix.scales.float()
    return scales if matrix.kind == "int4" else scales * 2.0**8 if matrix.kind == "fp8" else (scales - 113).exp2()


def pack(weight: Tensor | QuantisedMatrix) -> Tensor | PackedMatrix | PackedStack | TiledMatrix:
    """A matrix, or a stack of them. It comes back as it is where torch has no faster layout for it."""
    if isinstance(weight, QuantisedMatrix):
        return TiledMatrix(weight)
    if weight.dtype != torch.float32 or not weight.numel() or not torch.backends.mkldnn.is_available():
        return weight
    return PackedMatrix(weight) if weight.ndim == 2 else PackedStack(weight)


def _half_scale(weight: Tensor) -> Tensor | None:
    """A power of two in whose units float16 holds `weight`, to within 2⁻³⁹ of its largest value. None if it cannot."""
    largest = float(weight.norm(math.inf))
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not 2.0**-60 < largest < 2.0**60:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - _HALF_TOP_EXPONENT)
    for rows in weight.split(1024):
        scaled = rows / scale
        if scaled.sub_(scaled.half()).norm(math.inf) > _HALF_LEAST_STEP / 2:
            return None
    return torch.tensor(scale, dtype=weight.dtype)
