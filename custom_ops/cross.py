"""The ops of encoder-decoder models: attention within an encoder's inputs, and from a decoder to its cached results."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import attend, attention_fake
from autodeploy.custom_ops.paged import PlannedStep, attend_part, plan_for, write_slots
from autodeploy.custom_ops.registry import define_op, like_first, widen
from autodeploy.custom_ops.step import Step

CROSS = -1
"""As a cache layer's `window`: it holds an encoder's results. A row of its table is their number, then their pages."""
SPAN_TOKENS = 64
MAX_FEATURES = 16
"""In one batch. Each is large enough that more would be no faster."""
_MAX_SCORES = 2**22  # that exist at one time


@dataclass(frozen=True)
class EncoderInfo:
    features: tuple[int, ...] | None
    """The shape of one input. None if inputs are token ids."""
    dtype: torch.dtype
    """Of an input."""
    length: int
    """The positions that features become, or the most tokens that a text can have."""
    vocab_size: int
    """0 for features."""
    start_ids: tuple[int, ...]
    """What the decoder's prompt begins with."""
    unapplied: tuple[str, ...] = ()
    """The settings of the generation config that change what transformers writes for a text, and not what we do."""

    @property
    def largest_size(self) -> int:
        """Along the dynamic axis of one run of the model's own code."""
        return MAX_FEATURES if self.features else self.length


@define_op(attention_fake)
def encoder_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    offset_bias: Tensor | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    """Attention in both directions, to the keys less than `window` away. Operands are (batch, tokens, heads, size).

    `offset_bias` is (heads, 2 * reach + 1): what is added to a score, by `reach + query - key`, clamped to the table.

    With `spans`, the batch is 1 and holds many inputs. Each line is a run of at most `SPAN_TOKENS` queries: its start
    and end, then those of its input. Lines of zeros are padding, and so are tokens in no run, which yield zeros.
    """
    if spans is None:
        return _attend_within(q, k, v, scale, window, softcap, offset_bias)
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    for first, _, start, end in spans.tolist():
        if first == start < end:
            own = slice(start, end)
            out[:, own] = _attend_within(q[:, own], k[:, own], v[:, own], scale, window, softcap, offset_bias)
    return out


def _attend_within(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None, table: Tensor | None
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if window is None and softcap is None and table is None:
        grouped = q.shape[1] != k.shape[1]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=grouped)
    else:
        positions, parts = torch.arange(q.shape[2], device=q.device), []
        for queries in positions.split(max(1, _MAX_SCORES // q.shape[:3].numel())):
            offsets, bias = queries[:, None] - positions, None
            if table is not None:
                reach = table.shape[1] // 2
                bias = widen(table)[:, offsets.clamp(-reach, reach) + reach]
            visible = None if window is None else offsets.abs() < window
            parts.append(attend(q[:, :, queries], k, v, scale, softcap, None, visible, bias))
        out = torch.cat(parts, 2)
    return out.transpose(1, 2).contiguous()


@define_op(attention_fake)
def cross_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None = None) -> Tensor:
    """A decoder's queries attend to all of an encoder's keys. Operands are (1, tokens, heads, size)."""
    out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, softcap, None, None)
    return out.transpose(1, 2).contiguous()


@define_op(lambda *_: None, mutates=("k_cache", "v_cache"))
def store_keys(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, line: int) -> None:
    """Write (1, tokens, heads, size) keys and values to the cache. `slots[line]` has `page * page_size + offset`s."""
    _, heads, page_size, _ = k_cache.shape
    own, head_starts = slots[line, :, None], torch.arange(0, heads * page_size, page_size, device=k.device)
    places = own + own // page_size * ((heads - 1) * page_size) + head_starts
    write_slots(k_cache, places, k[0])
    write_slots(v_cache, places, v[0])


# It writes nothing. Saying that it does keeps it after `store_keys`, and among the ops that see every token.
@define_op(attention_fake, mutates=("k_cache", "v_cache"))
def paged_cross_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """`cross_attention` for a flat batch, to what `store_keys` wrote to the pages in `group` of each token's row."""
    out = q.new_zeros((*q.shape[1:3], v_cache.shape[-1]))
    for part in plan_for(_at_the_end(step, group), group, None, None, q.shape[2], k_cache.shape).parts:
        out[part.tokens] = attend_part(q[0], k_cache, v_cache, part, scale, softcap)
    return out[None]


def _at_the_end(step: Sequence[Tensor], group: int) -> PlannedStep:
    """The step with each token at the last position of its encoder's input, from which causal attention sees all."""
    plans: dict = step.plans if isinstance(step, PlannedStep) else {}
    if CROSS not in plans:
        _, rows, single_rows, tiles, counts, table = Step(*step)
        last = (table[group, rows, 0].long() - 1).clamp(min=0)
        plans[CROSS] = PlannedStep(last, rows, single_rows, tiles, counts, table[:, :, 1:])
    return plans[CROSS]


@define_op(like_first)
def running_count(flags: Tensor, positions: Tensor) -> Tensor:
    """The cumulative sum of (1, tokens) integers, which starts again wherever the position is 0."""
    totals = flags.cumsum(1, dtype=flags.dtype)
    return totals - (totals - flags).gather(1, torch.arange(flags.shape[1], device=flags.device) - positions)
