"""Attention over latents. A block of them is read once, and serves a tile of heads as both keys and values.

When single tokens are few, each one's context is cut into pieces, and another kernel combines their results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.step import TILE_TOKENS, Step
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.flash import LOG2_E, NO_SCORE
from autodeploy.custom_ops.triton.fp8 import for_kernel, narrow, widen
from autodeploy.custom_ops.triton.launcher import Launcher, Target, as_rows, cdiv, power_of_2

_MAX_PIECES = tl.constexpr(32)
_SPARE_TILES = 16  # programs beyond those for full tiles; any further tiles take another turn


class Form(NamedTuple):
    """What is fixed for a layer. Kernels take it as one compile-time constant."""

    heads: int
    size: int
    extra_size: int
    block: int
    extra_block: int
    """The two sizes, padded to powers of two."""
    page_size: int
    page_stride: int
    extra_page_stride: int
    factor: float
    """From a product to a score in base 2."""
    chosen: int
    """The keys that each token has chosen. 0: it sees all."""


@triton.jit
def _slots(latents: tl.tensor, extras: tl.tensor, pages: tl.tensor, positions: tl.tensor, F: tl.constexpr) -> tl.tensor:
    page, within = tl.load(pages + positions // F.page_size).to(tl.int64), positions % F.page_size
    return latents + page * F.page_stride + within * F.size, extras + page * F.extra_page_stride + within * F.extra_size


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["table"])
def _append(
    latent: tl.tensor,
    extra: tl.tensor,
    latents: tl.tensor,
    extras: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    table_width: int,
    latent_stride: int,
    extra_stride: int,
    F: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, d, e = tl.program_id(0).to(tl.int64), tl.arange(0, F.block), tl.arange(0, F.extra_block)
    slots = _slots(latents, extras, table + tl.load(rows + token) * table_width, tl.load(positions + token), F)
    wait_for_inputs(PDL)
    kept: tl.constexpr = latents.dtype.element_ty
    tl.store(slots[0] + d, narrow(tl.load(latent + token * latent_stride + d, d < F.size), kept), d < F.size)
    tl.store(slots[1] + e, narrow(tl.load(extra + token * extra_stride + e, e < F.extra_size), kept), e < F.extra_size)


@triton.jit
def _attend(
    q: tl.tensor,
    q_extra: tl.tensor,
    latents: tl.tensor,
    extras: tl.tensor,
    pages: tl.tensor,
    chosen: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    latest: tl.tensor,
    F: tl.constexpr,
    BT: tl.constexpr,
) -> tl.tensor:
    """The result over the keys from `start` to `end`, and the log of its total weight. Queries are (n, 1) pointers.

    With `chosen`, those two count along that list of positions.
    """
    d, e = tl.arange(0, F.block)[None, :], tl.arange(0, F.extra_block)[None, :]
    query, query_extra = tl.load(q + d, d < F.size, 0.0), tl.load(q_extra + e, e < F.extra_size, 0.0)
    top, total = tl.full((q.shape[0],), NO_SCORE, tl.float32), tl.zeros((q.shape[0],), tl.float32)
    result = tl.full((q.shape[0], F.block), 0.0, tl.float32)
    for first in range(start, end, BT):
        t = first + tl.arange(0, BT)
        held = tl.minimum(t, end - 1)
        slots = _slots(latents, extras, pages, held if chosen is None else tl.load(chosen + held), F)
        latent = widen(tl.load(slots[0][:, None] + d, d < F.size, 0.0)).to(query.dtype)
        extra = widen(tl.load(slots[1][:, None] + e, e < F.extra_size, 0.0)).to(query.dtype)
        scores = tl.dot(query_extra, tl.trans(extra), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latent), scores, input_precision="ieee") * F.factor
        scores = tl.where(t[None, :] <= tl.minimum(latest, end - 1), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        result = tl.dot(weights.to(latent.dtype), latent, result * fade[:, None], input_precision="ieee")
    total = tl.where(total == 0, 1.0, total)
    return result * (1 / total)[:, None], top + tl.log2(total)


@triton.jit
def _sink_share(log_total: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """What a head's sink leaves of its result."""
    return 1.0 if sinks is None else 1 / (1 + tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - log_total))


@triton.jit
def _pieces(counts: tl.tensor, num_tokens: tl.tensor, wanted: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The number of singles, and of pieces for each. Tokens that choose their keys share none, so all are singles."""
    count = num_tokens if F.chosen > 0 else tl.load(counts).to(tl.int32)
    return count, tl.minimum(tl.maximum(wanted // tl.maximum(count, 1), 1), _MAX_PIECES)


@triton.jit(do_not_specialize=["table_width", "num_tokens", "wanted"], do_not_specialize_on_alignment=["table"])
def _attention(
    q: tl.tensor,
    q_extra: tl.tensor,
    out: tl.tensor,
    latents: tl.tensor,
    extras: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    table_width: int,
    counts: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    extra_stride: int,
    extra_head_stride: int,
    sinks: tl.tensor,
    indices: tl.tensor,
    num_tokens: int,
    tiles: tl.tensor,
    partials: tl.tensor,
    wanted: int,
    F: tl.constexpr,
    BQ: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes the tiles, or without them the singles. Of their (token, head) pairs, a program has `BQ`."""
    first_line, d = (tl.num_programs(0) - 1 - tl.program_id(0)) * BQ, tl.arange(0, F.block)[None, :]
    line = first_line + tl.arange(0, BQ)[:, None]
    if tiles is None:
        num_items, pieces = _pieces(counts, num_tokens, wanted, F)
        num_items *= pieces
    else:
        num_items = tl.load(counts + 1).to(tl.int32)
    wait_for_inputs(PDL)
    for item in range(tl.program_id(1), num_items, tl.num_programs(1)):
        if tiles is None:
            first, count = tl.cast(item // pieces, tl.int64), 1
        else:
            first, count = tl.load(tiles + 2 * item), tl.load(tiles + 2 * item + 1).to(tl.int32)
        if first_line < count * F.heads:
            offset, head = tl.minimum(line // F.heads, count - 1), (line % F.heads).to(tl.int64)
            base, pages = tl.load(positions + first).to(tl.int32), table + tl.load(rows + first) * table_width
            start, end = 0, base + tl.minimum((first_line + BQ - 1) // F.heads + 1, count)
            chosen = None if indices is None else indices + first * F.chosen
            if indices is not None:
                end = tl.minimum(end, F.chosen)
            if tiles is None:
                span = tl.cdiv(end, pieces * BT) * BT
                start = item % pieces * span
                end = tl.minimum(start + span, end)
            token, real = first + offset, line < count * F.heads
            main = q + token * q_stride + head * q_head_stride
            other = q_extra + token * extra_stride + head * extra_head_stride
            result, weight = _attend(main, other, latents, extras, pages, chosen, start, end, base + offset, F, BT)
            whole, share = out + (token * F.heads + head) * F.size + d, _sink_share(weight[:, None], sinks, head)
            if tiles is not None:  # noqa: SIM114 - Triton settles this branch when it compiles
                tl.store(whole, result * share, real & (d < F.size))
            elif pieces == 1:
                tl.store(whole, result * share, real & (d < F.size))
            else:
                mine = partials + (item * F.heads + head) * (F.block + 4)
                tl.store(mine + d, result, real)
                tl.store(mine + F.block, weight[:, None], real)


@triton.jit(do_not_specialize=["num_tokens", "wanted"])
def _combine(
    partials: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,
    num_tokens: int,
    wanted: int,
    F: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, token, d = tl.program_id(0), tl.program_id(1), tl.arange(0, F.block)
    count, pieces = _pieces(counts, num_tokens, wanted, F)
    wait_for_inputs(PDL)
    if (token < count) & (pieces > 1):
        piece = tl.arange(0, _MAX_PIECES)
        theirs = partials + ((token * pieces + piece) * F.heads + head) * (F.block + 4)
        logs = tl.load(theirs + F.block, piece < pieces, NO_SCORE)
        weights = tl.exp2(logs - tl.max(logs, 0))
        results = tl.load(theirs[:, None] + d[None, :], (logs != NO_SCORE)[:, None], 0.0)
        result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
        result *= _sink_share(tl.max(logs, 0) + tl.log2(tl.sum(weights, 0)), sinks, head)
        tl.store(out + (token * F.heads + head) * F.size + d, result, d < F.size)


def _blocks(lines: int, q: Any, q_extra: Any, target: Target) -> dict[str, int] | None:
    """The largest that fit in shared memory, for `lines` queries that see the same keys."""
    block, extra_block = (max(power_of_2(x.shape[3]), 16) for x in (q, q_extra))
    for queries, keys, stages in ((64, 64, 2), (64, 32, 2), (32, 32, 2), (16, 64, 2), (16, 32, 2), (16, 16, 1)):
        staged = ((queries + stages * keys) * (block + extra_block) + queries * keys) * q.dtype.itemsize
        wasteful = queries > max(power_of_2(lines), 16) or (q.dtype.itemsize == 4 and stages > 1)
        fragile = queries >= 64 and block < 128  # Triton 3.6 miscompiles some narrow chains of Hopper's wide products
        if not (wasteful or fragile) and max(staged, queries * block * 4) <= target.shared_memory - 6144:
            return {"BQ": queries, "BT": keys, "num_warps": 8 if queries * block > 8192 else 4, "num_stages": stages}
    return None


def unsupported(q: Any, q_extra: Any, target: Target) -> str | None:
    fits = _blocks(1, q, q_extra, target)
    return None if fits else f"latents of size {q.shape[3]} in {q.dtype} do not fit in this GPU's shared memory"


def latent_attention(
    launch: Launcher,
    q: Tensor,
    q_extra: Tensor,
    latent: Tensor,
    extra: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    positions, rows, single_rows, tiles, counts, page_table = Step(*step)
    (_, tokens, heads, size), extra_size, target = q.shape, extra.shape[3], launch.target
    padded = (max(power_of_2(size), 16), max(power_of_2(extra_size), 16))
    paging = (v_cache.shape[2], v_cache.stride(0), k_cache.stride(0))
    form = Form(
        heads, size, extra_size, *padded, *paging, scale * LOG2_E.value, 0 if indices is None else indices.shape[2]
    )
    stores = (for_kernel(store, target) for store in (v_cache, k_cache))
    cache = (*stores, page_table[group], positions, rows, page_table.shape[2])
    latent, extra = as_rows(latent), as_rows(extra)
    launch(_append, (tokens,), latent, extra, *cache, latent.stride(0), extra.stride(0), F=form, num_warps=2)

    if indices is not None:
        indices, tiles, single_rows = indices.contiguous(), tiles[:0], rows
    out = q.new_zeros(q.shape) if len(tiles) else q.new_empty(q.shape)  # no tile covers the padding
    q, q_extra = (x if x.stride(3) == 1 else x.contiguous() for x in (q, q_extra))
    shared = (q, q_extra, out, *cache, counts, *q.stride()[1:3], *q_extra.stride()[1:3], sinks, indices, tokens)
    if len(tiles) and (blocks := _blocks(TILE_TOKENS, q, q_extra, target)):
        parts = cdiv(min(tokens, TILE_TOKENS) * heads, blocks["BQ"])
        grid = (parts, min(len(tiles), tokens // TILE_TOKENS + _SPARE_TILES))
        launch(_attention, grid, *shared, tiles, None, 0, F=form, **blocks)

    blocks = _blocks(heads, q, q_extra, target)
    assert blocks is not None
    parts, singles = cdiv(heads, blocks["BQ"]), len(single_rows)
    wanted = min(max(target.multiprocessors // parts, 1), singles * _MAX_PIECES.value)
    partials = q.new_empty(wanted * heads * (form.block + 4), dtype=torch.float32)
    launch(_attention, (parts, max(wanted, min(singles, 512))), *shared, None, partials, wanted, F=form, **blocks)
    if wanted > 1 and (len(tiles) or wanted >= 2 * singles):
        launch(_combine, (heads, min(singles, wanted // 2)), partials, out, counts, sinks, tokens, wanted, F=form)
    return out
