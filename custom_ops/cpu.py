"""Weights laid out for a CPU's products. They stand in for tensors in `F.linear`, so the ops' references use them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HALF_TOP_EXPONENT = 15
_HALF_LEAST_STEP = 2.0**-24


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


def pack(weight: Tensor) -> Tensor | PackedMatrix | PackedStack:
    """A matrix, or a stack of them. It comes back as it is where torch has no faster layout for it."""
    if not isinstance(weight, Tensor):
        return weight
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
