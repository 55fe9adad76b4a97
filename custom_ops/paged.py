"""Attention over the paged cache, for a flat batch of many sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attend, attention_fake, rope, visible_keys
from autodeploy.custom_ops.norm import rms_norm
from autodeploy.custom_ops.registry import REFERENCES, define_op
from autodeploy.custom_ops.step import Step

_MAX_ELEMENTS = 2**24  # of the scores or gathered keys that exist at one time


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
) -> Tensor:
    """Append `k` and `v` to the cache, then attend causally. Operands are (1, tokens, heads, size).

    With `q_norm` and `k_norm`, each head is first RMS-normalised; with the (positions, width) tables, then rotated.
    `step` is a `Step`, and `group` picks its page table. Cache slots that no live token owns may hold anything.
    """
    positions, rows, _, tiles, counts, page_table = Step(*step)
    q, k, v, table = q[0], k[0], v[0], page_table[group]
    if q_norm is not None:
        q, k = REFERENCES[rms_norm](q, q_norm, norm_eps), REFERENCES[rms_norm](k, k_norm, norm_eps)
    if cos_table is not None and sin_table is not None:
        cos, sin = cos_table[positions, None], sin_table[positions, None]
        q, k = REFERENCES[rope](q, cos, sin, interleaved), REFERENCES[rope](k, cos, sin, interleaved)

    _, kv_heads, page_size, key_size = k_cache.shape
    pages, offsets = table[rows, positions // page_size], positions % page_size
    k_cache[pages, :, offsets], v_cache[pages, :, offsets] = k, v

    out = q.new_zeros((*q.shape[:2], v.shape[-1]))
    num_singles, num_tiles = counts.tolist()
    for tokens in _token_blocks(num_singles, tiles[:num_tiles]):
        cost_per_key = max(tokens.shape[1] * q.shape[1], kv_heads * key_size)
        for part in _similar_lengths(tokens, positions, _MAX_ELEMENTS // cost_per_key):
            at = positions[part]
            keys, values, key_positions = _gather(k_cache, v_cache, table, rows[part[:, :1]], at, window)
            visible = visible_keys(at[:, None, :, None], key_positions[:, None, None, :], window)
            out[part] = attend(q[part].transpose(1, 2), keys, values, scale, softcap, sinks, visible).transpose(1, 2)
    return out[None]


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


def _gather(
    k_cache: Tensor, v_cache: Tensor, table: Tensor, rows: Tensor, at: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values that queries at positions `at` can see, as (lines, heads, keys, size), and their positions.

    Lines are padded with copies of their last key, so no unwritten slot is read; padding lies past every query.
    """
    last = at[:, -1:]
    first = torch.zeros_like(last) if window is None else (at[:, :1] - window + 1).clamp(min=0)
    key_positions = first + torch.arange(int((last - first).max()) + 1, device=at.device)
    held = key_positions.minimum(last)[:, None, :]
    _, kv_heads, page_size, _ = k_cache.shape
    pages = table[rows[:, :, None], held // page_size].long()
    within = torch.arange(kv_heads, device=at.device)[:, None] * page_size + held % page_size

    def read(cache: Tensor) -> Tensor:
        size = cache.shape[-1]
        if not cache.is_contiguous():
            return cache.flatten(1, 2)[pages, within]
        slots = pages * (kv_heads * page_size) + within
        return cache.view(-1, size).index_select(0, slots.flatten()).view(*slots.shape, size)

    return read(k_cache), read(v_cache), key_positions
