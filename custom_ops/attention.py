"""Attention over whole sequences, and rotary embeddings."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import REFERENCES, define_op, like_first, widen


@define_op(like_first)
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`x * cos + quarter_turn(x) * sin` on the first `cos.shape[-1]` features; the others pass through.

    Features pair up as (i, i + half), or as (2i, 2i + 1) when `interleaved`. `cos` and `sin` broadcast against `x`.
    """
    width = cos.shape[-1]
    part = widen(x[..., :width])
    if interleaved:
        turned = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
    part = (part * cos + turned * sin).to(x.dtype)
    return (part if width == x.shape[-1] else torch.cat((part, x[..., width:]), -1)).contiguous()


def visible_keys(
    query_positions: Tensor, key_positions: Tensor, window: int | None, chunk: int | None = None
) -> Tensor:
    """Causal visibility. A window counts the query's own position. Chunks start at the multiples of `chunk`."""
    visible = key_positions <= query_positions
    visible = visible if chunk is None else visible & (key_positions >= query_positions // chunk * chunk)
    return visible if window is None else visible & (key_positions > query_positions - window)


def position_bias(queries: Tensor, keys: Tensor, slopes: Tensor | None, by_distance: Tensor | None) -> Tensor | None:
    """What `attention`'s `slopes` and `distance_bias` add to the scores of queries and keys at these positions."""
    bias = None if slopes is None else slopes[:, None, None] * (keys - queries)
    if by_distance is None:
        return bias
    table = torch.nn.functional.pad(widen(by_distance).transpose(1, 2), (0, 1))
    looked_up = table.gather(3, (queries - keys).clamp(0, table.shape[3] - 1).expand(*table.shape[:3], -1))
    return looked_up if bias is None else looked_up + bias


def among(indices: Tensor, num_keys: int) -> Tensor:
    """(batch, queries, count) positions, of which -1 is none, as a (batch, 1, queries, keys) mask."""
    chosen = indices.new_zeros((*indices.shape[:2], num_keys + 1), dtype=torch.bool)
    return chosen.scatter_(2, indices.long() + 1, True)[:, None, :, 1:]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    visible: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    """Softmax attention on (batch, heads, tokens, size) operands. `visible` and `bias` broadcast against the scores."""
    batch, heads, queries, _ = q.shape
    grouped = (batch, k.shape[1], heads // k.shape[1] * queries, -1)
    scores = ((widen(q) * scale).reshape(grouped) @ widen(k).mT).view(batch, heads, queries, -1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = torch.where(visible, scores, -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        sink_scores = sinks.to(scores.dtype).view(1, heads, 1, 1).expand(batch, heads, queries, 1)
        weights = torch.cat((scores, sink_scores), -1).softmax(-1)[..., :-1]
    return (weights.reshape(grouped) @ widen(v)).view(batch, heads, queries, -1).to(q.dtype)


def attention_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


@define_op(attention_fake)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    chunk: int | None = None,
    slopes: Tensor | None = None,
    indices: Tensor | None = None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """Attention on (batch, tokens, heads, size) operands. Consecutive query heads share a key and value head.

    `sinks` has one extra softmax score per head. `mask` broadcasts against (batch, heads, queries, keys): a boolean
    one is true where a key is visible, and any other is added to the scores after the soft cap.

    Causal attention may also keep within each `chunk` of positions, and lower each score by the distance to its key
    times the head's entry in `slopes` (ALiBi). With `indices` from `select_keys`, a query sees only those keys.
    `distance_bias` is (batch, tokens, heads, extent): what a query adds to a score, by the distance to the key.
    """
    visible, bias = (mask, None) if mask is not None and mask.dtype == torch.bool else (None, mask)
    if causal:
        queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        earlier = visible_keys(queries[:, None], keys, window, chunk)
        visible = earlier if visible is None else visible & earlier
        if indices is not None:
            visible = visible & among(indices, len(keys))
        if (positional := position_bias(queries[:, None], keys, slopes, distance_bias)) is not None:
            bias = positional if bias is None else positional + bias
    out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, softcap, sinks, visible, bias)
    return out.transpose(1, 2).contiguous()


@define_op(lambda q, k, v, *_: attention_fake(q.transpose(1, 2), k, v))
def head_major_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    chunk: int | None = None,
    indices: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Causal attention as an attention interface is called: heads before tokens going in, after them coming out."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return REFERENCES[attention](q, k, v, scale, True, window, softcap, sinks, bias, chunk, None, indices)
