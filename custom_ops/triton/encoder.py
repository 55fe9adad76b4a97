"""Attention in both directions, within each of the inputs that an encoder's flat batch holds."""

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops import cross
from autodeploy.custom_ops.registry import REFERENCES
from autodeploy.custom_ops.triton.attention import layout_of, options_of, prefill_blocks
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.flash import LOG2_E, NO_SCORE, to_exponent
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv


@triton.jit
def _within(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    biases: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    L: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one head, and `BQ` of a span's queries. `L.extent` is the reach of the bias."""
    own, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    wait_for_inputs(PDL)
    base = tl.load(own + 2)  # positions count from the input's start
    first, last = (tl.load(own) - base).to(tl.int32) + tl.program_id(2) * BQ, (tl.load(own + 1) - base).to(tl.int32)
    if first >= last:
        return
    start, end = 0, (tl.load(own + 3) - base).to(tl.int32)
    if L.window > 0:
        start, end = tl.maximum(first - (L.window - 1), 0), tl.minimum(first + BQ + L.window - 1, end)
    d, e, at = (
        tl.arange(0, L.key_block)[None, :],
        tl.arange(0, L.value_block)[None, :],
        first + tl.arange(0, BQ)[:, None],
    )
    real, at = at < last, tl.minimum(at, last - 1)
    query = tl.load(q + (base + at) * q_stride + head * L.key_size + d, d < L.key_size, 0.0)
    k += base * k_stride + head // L.group * L.key_size
    v += base * v_stride + head // L.group * L.value_size

    top, total = tl.full((BQ,), NO_SCORE, tl.float32), tl.zeros((BQ,), tl.float32)
    result = tl.full((BQ, L.value_block), 0.0, tl.float32)
    for block in range(start, end, BT):
        t = block + tl.arange(0, BT)
        held = tl.minimum(t, end - 1).to(tl.int64)[:, None]
        keys = tl.load(k + held * k_stride + d, d < L.key_size, 0.0)
        scores = to_exponent(tl.dot(query, tl.trans(keys), input_precision="ieee"), L)
        offsets, visible = at - t[None, :], t[None, :] < end
        if biases is not None:
            column = tl.minimum(tl.maximum(offsets, -L.extent), L.extent) + L.extent
            scores += tl.load(biases + head * (2 * L.extent + 1) + column).to(tl.float32) * LOG2_E
        if L.window > 0:
            visible &= tl.abs(offsets) < L.window
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        values = tl.load(v + held * v_stride + e, e < L.value_size, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * fade[:, None], input_precision="ieee")
    where = ((base + at) * (L.kv_heads * L.group) + head) * L.value_size + e
    tl.store(out + where, result / total[:, None], real & (e < L.value_size))


def encoder_attention(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    offset_bias: Tensor | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    if spans is None:  # inputs of one length, for which torch has flash kernels
        return REFERENCES[cross.encoder_attention](q, k, v, scale, window, softcap, offset_bias)
    biases, reach = (None, 0) if offset_bias is None else (offset_bias.contiguous(), offset_bias.shape[1] // 2)
    layout = layout_of(q, k, v, 0, 0, 0, 0, False, 0.0, scale, window or 0, softcap or 0.0, False, reach)
    blocks = prefill_blocks(layout, q.element_size(), launch.target)
    assert blocks is not None
    blocks = blocks._replace(queries=min(blocks.queries, cross.SPAN_TOKENS), stages=min(blocks.stages, 2))
    out = q.new_zeros((*q.shape[:3], layout.value_size))
    grid = (len(spans), q.shape[2], cdiv(cross.SPAN_TOKENS, blocks.queries))
    q, k, v = (as_rows(x.flatten(2)) for x in (q, k, v))
    launch(
        _within,
        grid,
        q,
        k,
        v,
        out,
        spans,
        biases,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        L=layout,
        **options_of(blocks),
    )
    return out
