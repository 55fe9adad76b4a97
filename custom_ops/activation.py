"""Activations, plain and gated."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import define_op

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Activation(NamedTuple):
    """`f(gate)`, or `f(gate) * (up + shift)` when gated, where the input's last axis is `[gate | up]`.

    `limit` first clamps the gate from above and `up` on both sides. `alpha` makes silu `x * sigmoid(alpha * x)`.
    Ops take an activation as its `str()`, such as "silu gated limit=7.0".
    """

    function: str
    gated: bool = False
    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0

    def __str__(self) -> str:
        numbers = [name for name in ("alpha", "limit", "shift") if getattr(self, name) != self._field_defaults[name]]
        return " ".join([self.function, *["gated"] * self.gated, *(f"{n}={getattr(self, n)!r}" for n in numbers)])

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Activation":
        function, *words = text.split()
        numbers = {name: float(value) for name, _, value in (word.partition("=") for word in words) if value}
        return Activation(function, "gated" in words, **numbers)

    def width(self, input_width: int) -> int:
        return input_width // 2 if self.gated else input_width

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1) if self.gated else (x, None)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = None if up is None else up.clamp(-self.limit, self.limit)
        out = FUNCTIONS[self.function](gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
        if up is None:
            return out
        return out * (up + self.shift if self.shift else up)


@define_op(lambda x, activation: x.new_empty((*x.shape[:-1], Activation.parse(activation).width(x.shape[-1]))))
def activate(x: Tensor, activation: str) -> Tensor:
    """Apply an `Activation`."""
    return Activation.parse(activation)(x).contiguous()
