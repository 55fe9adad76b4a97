"""FP8 in kernels. GPUs before Ada have no such type, so there the codes travel as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.quantised import FP8, FP8_MAX
from autodeploy.custom_ops.triton.launcher import Target

LARGEST = tl.constexpr(FP8_MAX)


def for_kernel(x: Tensor, target: Target) -> Tensor:
    return x.view(torch.uint8) if x.dtype == FP8 and not target.has_fp8 else x


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """FP8 as float16, which holds it exactly. Wider types stay as they are."""
    if x.dtype == tl.uint8:
        bits = ((x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080).to(tl.int16)
        x = bits.to(tl.float16, bitcast=True) * 256
    elif x.dtype.primitive_bitwidth == 8:
        x = x.to(tl.float16)
    return x


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest value in `dtype`. FP8 saturates."""
    if dtype == tl.uint8:
        wide = x.to(tl.float32)
        # Scaled until float32's subnormals line up with those of FP8, whose code is then the bits from 20 on.
        bits = (tl.minimum(tl.abs(wide), LARGEST) * 2.0**-120).to(tl.int32, bitcast=True)
        code = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
        x = (code | (wide.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
    elif dtype.primitive_bitwidth == 8:
        x = x.to(tl.float32).to(dtype)
    return x
