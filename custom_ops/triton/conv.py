"""The causal convolution over a flat batch. Tiles run in parallel; the first of a sequence keeps its state."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops import step as layout
from autodeploy.custom_ops.recurrent import conv_state_shape
from autodeploy.custom_ops.triton.common import activation_constants, apply_activation, wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2
from autodeploy.custom_ops.triton.runs import (
    MIXED_PROGRAMS,
    SCRATCH_ROW,
    STATE_LINE,
    end_of_run,
    only_if,
    piece,
    state_at,
)

MAX_TAPS = 33
_CHANNELS = 256  # of a program; they lie in one line of the state


@triton.jit(do_not_specialize=["num_tokens", "table_width", "first_line"], do_not_specialize_on_alignment=["table"])
def _conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    x_stride: int,
    num_tokens: int,
    table_width: int,
    first_line: int,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    KEPT: tl.constexpr,
    PAGE: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`KEPT` is the number of earlier inputs that an output reads. Each takes `LINES` lines of `BC` elements."""
    channel, base = (
        tl.program_id(0) * BC + tl.arange(0, BC)[None, :],
        first_line * (STATE_LINE // BC) + tl.program_id(0),
    )
    real, num_tiles = channel < WIDTH, tl.load(counts + 1).to(tl.int32)
    num_items = num_tiles + tl.load(counts).to(tl.int32)
    wait_for_inputs(PDL)
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        first, end, row, starts = piece(item, num_tiles, tiles, rows)
        pages, live = table + row * table_width, row != SCRATCH_ROW
        resumes = starts & live & (tl.load(positions + first) > 0)
        edge = tl.where(starts, first, 0)  # inputs before it come from the state
        for start in range(first, end, BT):
            token = start + tl.arange(0, BT)[:, None]
            total = tl.zeros((BT, BC), tl.float32)
            if bias is not None:
                total += tl.load(bias + channel, real, 0.0).to(tl.float32)
            for tap in tl.static_range(KEPT + 1):
                source = token - (KEPT - tap)
                inputs = tl.load(x + source * x_stride + channel, real & (source >= edge) & (token < end), 0.0)
                inputs = inputs.to(tl.float32)
                if tap < KEPT:
                    held = only_if(resumes, source < edge)
                    kept = state_at(pool, pages, base + (source - edge + KEPT).to(tl.int32) * LINES, held, BC, PAGE)
                    inputs += tl.load(kept, held, 0.0)
                total += inputs * tl.load(weight + channel * (KEPT + 1) + tap, real, 0.0).to(tl.float32)
            total = tl.where(live, apply_activation(total, total, FUNCTION, GATED, ALPHA, LIMIT, SHIFT), 0.0)
            tl.store(out + token * WIDTH + channel, total, real & (token < end))
        if starts & live:
            slot = tl.arange(0, BK)[:, None]
            newest = end_of_run(first, end, row, rows, num_tokens) - KEPT + slot
            latest = tl.load(x + newest * x_stride + channel, real & (slot < KEPT) & (newest >= first), 0.0)
            stays = only_if(resumes, newest < first)
            old = state_at(pool, pages, base + (newest - first + KEPT).to(tl.int32) * LINES, stays, BC, PAGE)
            state = latest.to(tl.float32) + tl.load(old, stays, 0.0)
            tl.debug_barrier()  # every thread has read the old state
            tl.store(state_at(pool, pages, base + slot * LINES, slot < KEPT, BC, PAGE), state, slot < KEPT)


def cached_conv(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    pool: Tensor,
    step: Sequence[Tensor],
    offset: int,
) -> Tensor:
    positions, rows, _, tiles, counts, page_table = layout.Step(*step)
    (_, tokens, width), mixed, (kept, padded) = x.shape, len(tiles) > 0, conv_state_shape(weight.shape)
    out, x = x.new_zeros(x.shape) if mixed else x.new_empty(x.shape), as_rows(x)  # no tile covers the padding
    tensors = (x, weight.contiguous(), bias, out, pool, page_table[-1], positions, rows, tiles if mixed else rows)
    numbers = (x.stride(0), tokens, page_table.shape[2], offset // layout.STATE_LINE)
    sizes = {"WIDTH": width, "LINES": padded // _CHANNELS, "KEPT": kept, "PAGE": pool.shape[1], "BK": power_of_2(kept)}
    blocks = {"BT": 8 if mixed else 1, "BC": _CHANNELS, "num_warps": 4 if mixed else 2, "num_stages": 1}
    grid = (cdiv(width, _CHANNELS), min(tokens, MIXED_PROGRAMS) if mixed else tokens)
    launch(_conv, grid, *tensors, counts, *numbers, **sizes, **blocks, **activation_constants(activation))
    return out
