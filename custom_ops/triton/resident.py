"""A product of many tokens on Hopper: programs that stay resident, fed by the tensor memory accelerator.

It is a little slower than cuBLAS's product alone, but folds in what cuBLAS would leave to another pass over memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from autodeploy.custom_ops.quantised import QuantisedMatrix
from autodeploy.custom_ops.triton.common import activation_constants, apply_activation, banded, wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, Target, cdiv, power_of_2
from autodeploy.custom_ops.triton.packed import Matrix

_TILE, _DEPTH_BYTES, _STAGES = 128, 128, 4
_SHARED_MEMORY = 230_000
_LEAST_FILL = 0.72  # of its waves of tiles. Below this, cuBLAS gains more from tiles that fit the tokens.


@triton.jit
def _finish(
    sums: tl.tensor, x_scale: tl.tensor, scales: tl.tensor, bias: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """For the weight's rows from `first` on."""
    rows = first + tl.arange(0, sums.shape[1])[None, :]
    if scales is not None:
        sums = sums * x_scale * tl.load(scales + rows, rows < end, 0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + rows, rows < end, 0.0).to(tl.float32)
    return sums


@triton.jit
def _write(out: tl.tensor, m: tl.tensor, n: tl.tensor, values: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        out.atomic_add([m, n], values.to(out.dtype))
    else:
        out.store([m, n], values.to(out.dtype))


@triton.jit(do_not_specialize=["M"])
def _resident(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    M: int,
    N: int,
    K: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The two halves of a tile are the same outputs' gate and up rows, or else neighbouring outputs.
    WIDTH: tl.constexpr = TILE if GATED else 2 * TILE
    ROUGH: tl.constexpr = x.dtype != tl.float16  # the others round more coarsely than that
    token_tiles, column_tiles = tl.cdiv(M, TILE), tl.cdiv(N, WIDTH)
    wait_for_inputs(PDL)
    for tile in tl.range(tl.program_id(0), token_tiles * column_tiles, tl.num_programs(0), flatten=True):
        m, n = banded(tile, token_tiles, column_tiles)
        m, n = m * TILE, n * WIDTH
        sums = tl.zeros((TILE, 2 * TILE), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            both = weight.load([0, n, step * BK]).reshape(2 * TILE, BK)
            sums = tl.dot(x.load([m, step * BK]), both.T, sums)
        x_scale = None if x_scales is None else tl.load(x_scales + tl.minimum(m + tl.arange(0, TILE), M - 1))[:, None]
        left, right = tl.split(tl.permute(tl.reshape(sums, (TILE, 2, TILE)), (0, 2, 1)))
        left = _finish(left, x_scale, scales, bias, n, N)
        if GATED:
            right = _finish(right, x_scale, scales, bias, N + n, 2 * N)
        _write(out, m, n, apply_activation(left, right, FUNCTION, GATED, ALPHA, LIMIT, SHIFT, ROUGH), ADD)
        if not GATED:
            right = _finish(right, x_scale, scales, bias, n + TILE, N)
            _write(out, m, n + TILE, apply_activation(right, right, FUNCTION, GATED, ALPHA, LIMIT, SHIFT, ROUGH), ADD)


def suits_resident(x: Tensor, outputs: int, width: int, target: Target) -> bool:
    """Whether `resident` can run, with enough tiles to occupy the GPU."""
    able = target.capability == 90 and target.shared_memory >= _SHARED_MEMORY and x.element_size() <= 2
    aligned = x.shape[1] * x.element_size() % 16 == 0 and width % 8 == 0 and x.storage_offset() % 8 == 0
    tiles = power_of_2(len(x)) // _TILE * cdiv(outputs, 2 * _TILE)
    least_tokens, least_share = (_TILE // 2, 0.5) if x.element_size() == 1 else (_TILE, 0.9)
    waves = cdiv(cdiv(len(x), _TILE) * cdiv(outputs, 2 * _TILE), target.multiprocessors)
    full = x.element_size() == 1 or len(x) * outputs >= _LEAST_FILL * waves * target.multiprocessors * 2 * _TILE**2
    return bool(able and aligned and full and len(x) > least_tokens and tiles >= least_share * target.multiprocessors)


def resident(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    x_scales: Tensor | None = None,
    add: bool = False,
) -> None:
    """Write the product to `out`, or `add` it there. With `x_scales`, both operands are FP8, scaled by row."""
    (tokens, width), (outputs, inputs), depth = out.shape, weight.shape, _DEPTH_BYTES // x.element_size()
    codes, scales = (weight.codes, weight.scales) if isinstance(weight, QuantisedMatrix) else (weight, None)
    parts = outputs // width
    blocks = (
        (x, [_TILE, depth]),
        (codes.view(parts, width, inputs), [parts, 2 * _TILE // parts, depth]),
        (out, [_TILE, _TILE]),
    )
    tensors = (*(TensorDescriptor.from_tensor(*pair) for pair in blocks), x_scales, scales, bias)
    grid = (min(cdiv(tokens, _TILE) * cdiv(outputs, 2 * _TILE), launch.target.multiprocessors),)
    options = {"ADD": add, "TILE": _TILE, "BK": depth, "num_warps": 8, "num_stages": _STAGES}
    launch(_resident, grid, *tensors, tokens, width, inputs, **options, **activation_constants(activation))
