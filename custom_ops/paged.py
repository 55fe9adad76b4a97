"""Attention over the paged cache, for a flat batch of many sequences."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attend, attention_fake, position_bias, rope, visible_keys
from autodeploy.custom_ops.norm import rms_norm
from autodeploy.custom_ops.quantised import FP8, FP8_MAX
from autodeploy.custom_ops.registry import REFERENCES, define_op, widen
from autodeploy.custom_ops.step import Step

_MAX_ELEMENTS = 2**24  # of the scores or gathered keys that exist at one time


class _Part(NamedTuple):
    """Sequences of similar length, one to a line. Short lines repeat their last token, and their last key."""

    tokens: Tensor  # (lines, queries)
    slots: Tensor  # (lines, KV heads, keys): indices into the cache as a list of heads' vectors
    visible: Tensor | None  # (lines, 1, queries, keys); None when all are
    queries: Tensor  # (lines, 1, queries, 1) and
    keys: Tensor  # (lines, 1, 1, keys): their positions


class _Plan(NamedTuple):
    new_slots: Tensor  # (tokens, KV heads)
    parts: list[_Part]


class PlannedStep(Step):
    """A step that is used once, so that its layers can share the reference's index arithmetic."""

    @functools.cached_property
    def plans(self) -> dict[Any, _Plan]:
        return {}


@define_op(attention_fake, mutates=("k_cache", "v_cache"))
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cos_table: Tensor | None = None,
    sin_table: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 0.0,
    chunk: int | None = None,
    slopes: Tensor | None = None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """Append `k` and `v` to the cache, then attend causally. Operands are (1, tokens, heads, size).

    With `q_norm` and `k_norm`, each head is first RMS-normalised; with the (positions, width) tables, then
    rotated. `step` is a `Step`, and `group` picks its page table. Slots that no live token owns may hold anything.
    A `chunk` comes with a `window` of the same size, by which its pages are given back. The cache may be FP8.
    """
    q, k, v, plan = q[0], k[0], v[0], plan_for(step, group, window, chunk, q.shape[2], k_cache.shape)
    if q_norm is not None:
        q, k = REFERENCES[rms_norm](q, q_norm, norm_eps), REFERENCES[rms_norm](k, k_norm, norm_eps)
    if cos_table is not None and sin_table is not None:
        cos, sin = (table.index_select(0, step[0]).unsqueeze(1) for table in (cos_table, sin_table))
        both = REFERENCES[rope](torch.cat((q, k), 1), cos, sin, interleaved)
        q, k = both.split((q.shape[1], k.shape[1]), 1)
    write_slots(k_cache, plan.new_slots, k)
    write_slots(v_cache, plan.new_slots, v)

    out = q.new_zeros((*q.shape[:2], v.shape[-1]))
    for part in plan.parts:
        by_distance = None if distance_bias is None else distance_bias[0, part.tokens]
        bias = position_bias(part.queries, part.keys, slopes, by_distance)
        out[part.tokens] = attend_part(q, k_cache, v_cache, part, scale, softcap, sinks, bias)
    return out[None]


def attend_part(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    part: _Part,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """For the part's tokens of `q`, which is (tokens, heads, size)."""
    k, v = (read_slots(cache, part.slots).to(q.dtype) for cache in (k_cache, v_cache))
    q = q[part.tokens].transpose(1, 2)
    if q.is_cpu and softcap is None and sinks is None and bias is None:
        return _fused_attend(q, k, v, scale, part.visible).transpose(1, 2)
    return attend(q, k, v, scale, softcap, sinks, part.visible, bias).transpose(1, 2)


def _fused_attend(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """`attend` in one pass. The query heads of a group become lines of one head, so that its keys are read once."""
    lines, heads, queries, size = q.shape
    if visible is None:  # with no mask, torch gives zeros for a few scores that are all NaN
        mask = q.new_ones((1, k.shape[2]), dtype=torch.bool)
    else:
        mask = visible[:, :, None].expand(-1, -1, heads // k.shape[1], -1, -1).flatten(2, 3)
    grouped = widen(q).reshape(lines, k.shape[1], -1, size)
    out = torch.nn.functional.scaled_dot_product_attention(grouped, widen(k), widen(v), mask, scale=scale)
    return out.reshape(lines, heads, queries, -1).to(q.dtype)


def plan_for(step: Sequence[Tensor], *layer: Any) -> _Plan:
    """Which slots a layer writes and reads. `layer` is its group, window, chunk, query heads and keys' shape."""
    plans = step.plans if isinstance(step, PlannedStep) else {}
    if layer not in plans:
        plans[layer] = _plan(Step(*step), *layer)
    return plans[layer]


def _plan(step: Step, group: int, window: int | None, chunk: int | None, heads: int, cache_shape: torch.Size) -> _Plan:
    positions, rows, table, device = step.positions, step.rows, step.page_table[group], step.rows.device
    _, kv_heads, page_size, key_size = cache_shape
    head_starts = torch.arange(kv_heads, device=device)[:, None] * page_size

    def slots(rows: Tensor, positions: Tensor) -> Tensor:
        pages = table[rows, positions // page_size].long()
        return (pages * (kv_heads * page_size) + positions % page_size)[:, None, :] + head_starts

    parts, (num_singles, num_tiles) = [], step.counts.tolist()
    for block in _token_blocks(num_singles, step.tiles[:num_tiles]):
        cost_per_key = max(block.shape[1] * heads, kv_heads * key_size)
        for tokens in _similar_lengths(block, positions, _MAX_ELEMENTS // cost_per_key):
            at = positions[tokens]
            last = at[:, -1:]
            first = torch.zeros_like(last) if window is None else (at[:, :1] - window + 1).clamp(min=0)
            keys = first + torch.arange(int((last - first).max()) + 1, device=device)
            pairs = (at[:, None, :, None], keys[:, None, None, :])
            visible, read = visible_keys(*pairs, window, chunk), slots(rows[tokens[:, :1]], keys.minimum(last))
            parts.append(_Part(tokens, read, None if visible.all() else visible, *pairs))
    return _Plan(slots(rows[:, None], positions[:, None])[:, :, 0], parts)


def _token_blocks(num_singles: int, tiles: Tensor) -> list[Tensor]:
    """Token indices as rectangles with one sequence to a line. Short lines repeat their last token."""
    blocks = [torch.arange(num_singles, device=tiles.device)[:, None]] if num_singles else []
    if len(tiles):
        first, count = tiles[:, :1], tiles[:, 1:]
        blocks.append(first + torch.arange(int(count.max()), device=tiles.device).minimum(count - 1))
    return blocks


def _similar_lengths(tokens: Tensor, positions: Tensor, max_keys: int) -> list[Tensor]:
    """Split lines into batches of at most `max_keys` padded keys, in which padding at most doubles the work."""
    if len(tokens) == 1:
        return [tokens]
    lengths, order = (positions[tokens[:, -1]] + 1).clamp(min=64).sort(descending=True)
    batches, start = [], 0
    while start < len(order):
        longest = int(lengths[start])
        end = min(int((lengths * 2 >= longest).sum()), start + max(1, max_keys // longest))
        batches.append(tokens[order[start:end]])
        start = end
    return batches


def _by_page(cache: Tensor, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For a layer that fills only part of each page of the pool."""
    pages = cache.flatten(1, 2)
    return pages, (slots // pages.shape[1], slots % pages.shape[1])


def write_slots(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    if cache.dtype == FP8:
        cache, values = cache.view(torch.uint8), values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    flat, index = (cache.view(-1, cache.shape[-1]), (slots,)) if cache.is_contiguous() else _by_page(cache, slots)
    flat.index_put_(index, values)


def read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    if cache.dtype == FP8:  # torch indexes it only as bytes
        return read_slots(cache.view(torch.uint8), slots).view(FP8)
    if cache.is_contiguous():
        return torch.nn.functional.embedding(slots, cache.view(-1, cache.shape[-1]))
    pages, index = _by_page(cache, slots)
    return pages[index]
