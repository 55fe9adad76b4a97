"""Matrices that stay in 8 or 4 bits. They stand in for tensors in `F.linear`, so the ops' references use them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Kind = Literal["fp8", "int4", "mxfp4"]


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a float32 scale of shape (..., 1) for each row."""
    scales = (x.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """An (outputs, inputs) matrix, or a stack of them. Every tensor is contiguous.

    | kind | `codes` | `scales` | value |
    |---|---|---|---|
    | fp8 | float8_e4m3fn | any float | code * scale |
    | int4 | uint8, two columns each | any float | (code - zero) * scale |
    | mxfp4 | uint8, two columns each | uint8 | E2M1(code) * 2 ** (scale - 127) |

    Of two columns, the even one is in the low four bits.
    """

    kind: Kind
    codes: Tensor  # (..., outputs, columns), or half as many
    scales: Tensor  # (..., outputs, groups)
    group: int
    """Neighbouring columns that share a scale. A row's last group may be short."""
    zeros: Tensor | None = None  # uint8, shaped as `scales`; None is 8
    order: Tensor | None = None  # (..., columns) int64: the input that each column multiplies; None is in order
    rounds_inputs: bool = False
    """Each token may be rounded to FP8 too, with a scale of its own. The reference does; a kernel need not."""

    @property
    def shape(self) -> torch.Size:
        *rows, width = self.codes.shape
        return torch.Size((*rows, width if self.kind == "fp8" else 2 * width))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> "QuantisedMatrix":
        """Experts of a stack, or a slice of a matrix's rows."""
        zeros = None if self.zeros is None else self.zeros[index]
        order = self.order if self.order is None or self.order.ndim == 1 else self.order[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros, order=order)

    def values(self) -> Tensor:
        """In float32, with the columns as they are stored."""

        def per_column(by_group: Tensor) -> Tensor:
            if by_group.shape[-1] == 1:
                return by_group
            return by_group.repeat_interleave(self.group, -1)[..., : self.shape[-1]]

        if self.kind == "fp8":
            return self.codes.float() * per_column(self.scales.float())
        codes = torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(-2)
        if self.kind == "int4":
            zeros = 8 if self.zeros is None else per_column(self.zeros)
            return (codes.float() - zeros) * per_column(self.scales.float())
        table = torch.tensor(_FP4_VALUES, device=codes.device)
        return torch.cat((table, -table))[codes.int()] * per_column(torch.exp2(self.scales.float() - 127))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._linear(*args) if function is F.linear and not kwargs else NotImplemented

    @staticmethod
    def _linear(x: Tensor, weight: "QuantisedMatrix", bias: Tensor | None = None) -> Tensor:
        inputs = (x if weight.order is None else x.index_select(-1, weight.order)).float()
        if weight.rounds_inputs:
            codes, scales = to_fp8(inputs)
            inputs = codes.float() * scales
        return F.linear(inputs, weight.values(), None if bias is None else bias.float()).to(x.dtype)
