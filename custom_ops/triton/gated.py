"""A gated product of many tokens on Hopper: programs that stay resident, fed by the tensor memory accelerator.

It is a little slower than cuBLAS's product alone, but never writes the gate and up values out.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from autodeploy.custom_ops.triton.common import activation_constants, apply_activation, banded, wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, Target, cdiv, power_of_2

_TILE, _DEPTH, _STAGES = 128, 64, 4
_SHARED_MEMORY = 230_000


@triton.jit(do_not_specialize=["M"])
def _gated(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    TILE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token_tiles, column_tiles = tl.cdiv(M, TILE), tl.cdiv(N, TILE)
    wait_for_inputs(PDL)
    for tile in tl.range(tl.program_id(0), token_tiles * column_tiles, tl.num_programs(0), flatten=True):
        m, n = banded(tile, token_tiles, column_tiles)
        sums = tl.zeros((TILE, 2 * TILE), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            both = weight.load([0, n * TILE, step * BK]).reshape(2 * TILE, BK)
            sums = tl.dot(x.load([m * TILE, step * BK]), both.T, sums)
        gate, up = tl.split(tl.permute(tl.reshape(sums, (TILE, 2, TILE)), (0, 2, 1)))
        out.store([m * TILE, n * TILE], apply_activation(gate, up, FUNCTION, GATED, ALPHA, LIMIT, SHIFT).to(out.dtype))


def suits_gated(x: Tensor, width: int, target: Target) -> bool:
    """Whether `gated` can run, with enough tiles to occupy the GPU."""
    able = target.capability == 90 and target.shared_memory >= _SHARED_MEMORY and x.element_size() == 2
    aligned = x.shape[1] % 8 == 0 and width % 8 == 0 and x.storage_offset() % 8 == 0
    tiles = power_of_2(len(x)) // _TILE * cdiv(width, _TILE)
    return bool(able and aligned and len(x) > _TILE and tiles >= 0.9 * target.multiprocessors)


def gated(launch: Launcher, x: Tensor, weight: Tensor, activation: str) -> Tensor:
    (tokens, inputs), width = x.shape, len(weight) // 2
    out = x.new_empty((tokens, width))
    blocks = ((x, [_TILE, _DEPTH]), (weight.view(2, width, inputs), [2, _TILE, _DEPTH]), (out, [_TILE, _TILE]))
    descriptors = (TensorDescriptor.from_tensor(*pair) for pair in blocks)
    grid = (min(cdiv(tokens, _TILE) * cdiv(width, _TILE), launch.target.multiprocessors),)
    options = {"TILE": _TILE, "BK": _DEPTH, "num_warps": 8, "num_stages": _STAGES}
    launch(_gated, grid, *descriptors, tokens, width, inputs, **options, **activation_constants(activation))
    return out
