"""What the decode and prefill kernels share: preparing heads, addressing pages, and the online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from autodeploy.custom_ops.triton.common import tanh
from autodeploy.custom_ops.triton.fp8 import narrow, widen

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees no key yet makes no NaN


class Layout(NamedTuple):
    """What is fixed for a layer. Kernels take it as one compile-time constant."""

    kv_heads: int
    group: int
    """Query heads for each KV head."""
    key_size: int
    value_size: int
    key_block: int
    value_block: int
    """The two sizes, padded to powers of two."""
    page_size: int
    key_page_stride: int
    value_page_stride: int
    rotary_size: int
    interleaved: bool
    norm_eps: float
    scale: float
    window: int
    """0: none."""
    softcap: float
    """0: none."""
    chunked: bool = False
    """Whether the window starts at a multiple of its size."""
    extent: int = 0
    """The distances for which each query has a bias."""


@triton.jit
def first_key(positions: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The earliest position that a query sees."""
    if CHUNKED:
        first = positions // WINDOW * WINDOW
    elif WINDOW > 0:
        first = tl.maximum(positions - (WINDOW - 1), 0)
    else:
        first = positions * 0
    return first


@triton.jit
def load_heads(
    heads: tl.tensor, positions: tl.tensor, norm: tl.tensor, cos: tl.tensor, sin: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Queries or keys, normalised and rotated. `heads` points at each one's start; both arguments are (n, 1)."""
    d = tl.arange(0, L.key_block)[None, :]
    inside = d < L.key_size
    x = tl.load(heads + d, inside, 0.0)
    if norm is not None or cos is not None:
        wide = x.to(tl.float32)
        if norm is not None:
            scale = tl.rsqrt(tl.sum(wide * wide, 1) / L.key_size + L.norm_eps)[:, None]
            wide *= scale * tl.load(norm + d, inside, 0.0).to(tl.float32)
        if cos is not None:
            turning = d < L.rotary_size
            if L.interleaved:
                partner, leads = d ^ 1, d % 2 == 0
            else:
                partner, leads = (d + L.rotary_size // 2) % L.rotary_size, d < L.rotary_size // 2
            other = tl.load(heads + partner, turning, 0.0).to(tl.float32)
            if norm is not None:
                other *= scale * tl.load(norm + partner, turning, 0.0).to(tl.float32)
            angle = positions * L.rotary_size + d
            wide *= tl.load(cos + angle, turning, 1.0).to(tl.float32)
            wide += tl.where(leads, -other, other) * tl.load(sin + angle, turning, 0.0).to(tl.float32)
        x = wide.to(x.dtype)
    return x


@triton.jit
def slots(
    keys: tl.tensor, values: tl.tensor, pages: tl.tensor, head: tl.tensor, positions: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Where keys and values start, for (n, 1) pages and positions."""
    pages, within = pages.to(tl.int64), head * L.page_size + positions % L.page_size
    return (
        keys + pages * L.key_page_stride + within * L.key_size,
        values + pages * L.value_page_stride + within * L.value_size,
    )


@triton.jit
def store_slots(
    key_slots: tl.tensor, value_slots: tl.tensor, key: tl.tensor, value: tl.tensor, real: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Returns the key and the value as they will be read back."""
    d, e = tl.arange(0, L.key_block)[None, :], tl.arange(0, L.value_block)[None, :]
    key, value = narrow(key, key_slots.dtype.element_ty), narrow(value, value_slots.dtype.element_ty)
    tl.store(key_slots + d, key, real & (d < L.key_size))
    tl.store(value_slots + e, value, real & (e < L.value_size))
    return widen(key), widen(value)


@triton.jit
def to_exponent(products: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Scores in base 2."""
    if L.softcap > 0:
        products = tanh(products * (L.scale / L.softcap)) * (L.softcap * LOG2_E)
    else:
        products *= L.scale * LOG2_E
    return products


@triton.jit
def bias_at(biases: tl.tensor, tokens: tl.tensor, heads: tl.tensor, distances: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """In base 2, with a line for each query."""
    where = (tokens * (L.kv_heads * L.group) + heads[:, None]) * L.extent + distances
    return tl.load(biases + where, (distances >= 0) & (distances < L.extent), 0.0).to(tl.float32) * LOG2_E


@triton.jit
def attend(
    q: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    latest: tl.tensor,
    slopes: tl.tensor,
    biases: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    L: tl.constexpr,
    BT: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Fold the keys at positions `start` to `end` into a running softmax. No slot outside them is read.

    Unless `MASKED`, they are whole blocks that every query sees. Each query is at its position `latest`, in its head.
    """
    d, e = tl.arange(0, L.key_block)[None, :], tl.arange(0, L.value_block)[None, :]
    if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # which FP8 becomes in one instruction
    # Shared memory transposes only 16-bit elements quickly, so FP8 values are read in pairs, and summed apart.
    PAIRS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth == 8 and L.value_size % 32 == 0 and q.shape[0] < 64
    if PAIRS:
        out, odd_out = tl.split(tl.reshape(out, (out.shape[0], L.value_block // 2, 2)))
    for first in range(start, end, BT):
        t = first + tl.arange(0, BT)
        held = tl.minimum(t, end - 1) if MASKED else t
        k, v = slots(keys, values, tl.load(table + held // L.page_size)[:, None], head, held[:, None], L)
        k = tl.load(k + d) if L.key_size == L.key_block else tl.load(k + d, d < L.key_size, 0.0)
        scores, factor = tl.dot(q, tl.trans(widen(k).to(q.dtype)), input_precision="ieee"), L.scale * LOG2_E
        if L.softcap > 0 or L.scale <= 0 or slopes is not None or biases is not None:
            scores, factor = to_exponent(scores, L), 1.0
        if slopes is not None:
            scores += tl.load(slopes + heads)[:, None] * LOG2_E * (t[None, :] - latest)
        if biases is not None:
            scores += bias_at(biases, tokens, heads, latest - t[None, :], L)
        if MASKED:
            visible = t[None, :] <= tl.minimum(latest, end - 1)
            if L.window > 0:
                visible &= t[None, :] >= first_key(latest, L.window, L.chunked)
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, fade = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        if PAIRS:
            pair = tl.arange(0, L.value_block // 2)[None, :]
            both = tl.load(v.to(tl.pointer_type(tl.uint16)) + pair, pair < L.value_size // 2, 0)
            v = both.to(tl.uint8).to(values.dtype.element_ty, bitcast=True)
            odd = widen((both >> 8).to(tl.uint8).to(values.dtype.element_ty, bitcast=True))
            odd_out = tl.dot(weights.to(q.dtype), odd.to(q.dtype), odd_out * fade[:, None], input_precision="ieee")
        else:
            v = tl.load(v + e) if L.value_size == L.value_block else tl.load(v + e, e < L.value_size, 0.0)
        out = tl.dot(weights.to(q.dtype), widen(v).to(q.dtype), out * fade[:, None], input_precision="ieee")
    if PAIRS:
        out = tl.interleave(out, odd_out)
    return top, total, out


@triton.jit
def finish(top: tl.tensor, total: tl.tensor, out: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads).to(tl.float32) * LOG2_E - top)
    return out * (1 / total)[:, None]
