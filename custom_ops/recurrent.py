"""Layers that carry a state from token to token: causal convolutions and linear recurrences.

Each has a form for whole sequences, and one for a flat batch, which keeps every sequence's state in the cache's pages.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.registry import define_op, like_first, widen
from autodeploy.custom_ops.step import SCRATCH_ROW, STATE_LINE, Step


def conv_state_shape(weight_shape: Sequence[int]) -> tuple[int, int]:
    """The latest inputs, oldest first, with the channels padded to whole lines."""
    channels, taps = weight_shape
    return taps - 1, -(-channels // STATE_LINE) * STATE_LINE


def recurrence_state_shape(k_shape: Sequence[int], v_shape: Sequence[int]) -> tuple[int, int, int]:
    """(heads, value size, key size), with the last padded to a power of two."""
    return v_shape[2], v_shape[3], 1 << (k_shape[3] - 1).bit_length()


def _convolve(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Advances `state`, which is (batch, taps - 1, channels), in place."""
    tokens, inputs = x.shape[1], torch.cat((state, x.to(state.dtype)), 1)
    state.copy_(inputs[:, tokens:])
    out = torch.zeros_like(inputs[:, :tokens]) + (0 if bias is None else bias)
    for tap, gains in enumerate(weight.T):
        out.addcmul_(inputs[:, tap : tap + tokens], gains)
    return (Activation.parse(activation)(out) if activation else out).to(x.dtype)


@define_op(like_first)
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Each channel of `x`, (batch, tokens, channels), filtered over the tokens up to its own, after zeros.

    `weight` is (channels, taps), and its last tap meets the newest token. `activation` is not gated.
    """
    state = widen(x.new_zeros((len(x), weight.shape[1] - 1, x.shape[2])))
    return _convolve(state, x, weight, bias, activation)


def _recur(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    rates: Tensor | None,
    delta: bool,
    unit_eps: float | None,
    scale: float,
) -> Tensor:
    """Advances `state`, which is (batch, heads, value size, key size), in place."""
    out = v.new_empty(v.shape)
    q, k, v, decay, strength = (x.to(state.dtype) for x in (q, k, v, decay, strength))
    if unit_eps is not None:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + unit_eps) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).unsqueeze(3) for x in (q * scale, k))
    for token in range(v.shape[1]):
        state *= (decay[:, token] if rates is None else decay[:, token] * rates).exp()
        change = v[:, token] - (k[:, token] @ state.mT)[:, :, 0] if delta else v[:, token]
        state.addcmul_((change * strength[:, token]).unsqueeze(3), k[:, token])
        out[:, token] = (q[:, token] @ state.mT)[:, :, 0]
    return out


def _like_values(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return like_first(v)


@define_op(_like_values)
def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    rates: Tensor | None = None,
    delta: bool = False,
    unit_eps: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Linear attention, which covers Mamba 1 and 2 and the delta rules. Operands are (batch, tokens, heads, size).

    Each head has a (value size, key size) state `S`, at first zero. Consecutive heads share a query and a key.

        S *= exp(decay * rates)
        S += outer(strength * (v - S @ k if delta else v), k)
        out = scale * S @ q

    `decay` is (batch, tokens, heads, value size or 1, key size or 1), `strength` is (batch, tokens, heads, value size
    or 1), and `rates` is (heads, value size, key size). With `unit_eps`, `q` and `k` are first scaled to length 1.
    """
    state = widen(v.new_zeros((len(v), *v.shape[2:], k.shape[3])))
    return _recur(state, q, k, v, decay, strength, rates, delta, unit_eps, scale)


def _runs(step: Step) -> list[Tensor]:
    """Token indices as rectangles with one sequence to a line, without the padding."""
    rows, counts = step.rows.unique_consecutive(return_counts=True)
    live = rows != SCRATCH_ROW
    firsts, counts = (counts.cumsum(0) - counts)[live], counts[live]
    return [firsts[counts == n, None] + torch.arange(n, device=rows.device) for n in counts.unique().tolist()]


def _with_states(pool: Tensor, step: Step, offset: int, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rectangle of tokens with its sequences' states, which go back to their pages when the caller is done."""
    size, lines_per_page = torch.Size(shape).numel(), pool.shape[1] // STATE_LINE
    lines = offset // STATE_LINE + torch.arange(-(-size // STATE_LINE), device=pool.device)
    for tokens in _runs(step):
        pages = step.page_table[-1][step.rows[tokens[:, :1]], lines // lines_per_page]
        where = (pages.long() * lines_per_page + lines % lines_per_page).flatten()
        states = F.embedding(where, pool.view(-1, STATE_LINE)).view(len(tokens), -1)
        states[step.positions[tokens[:, 0]] == 0] = 0
        yield tokens, states[:, :size].unflatten(1, shape)
        pool.view(-1, STATE_LINE).index_copy_(0, where, states.view(-1, STATE_LINE))


@define_op(like_first, mutates=("pool",))
def cached_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    pool: Tensor,
    step: Sequence[Tensor],
    offset: int,
) -> Tensor:
    """`causal_conv` on a flat batch. The state is at element `offset` of each sequence's own, in the pages of `pool`.

    A sequence at position 0 starts from zeros, whatever its pages hold. Padding gives zeros, and touches no page.
    """
    out = x.new_zeros(x.shape)
    for tokens, states in _with_states(pool, Step(*step), offset, conv_state_shape(weight.shape)):
        out[0, tokens] = _convolve(states[..., : len(weight)], x[0, tokens], weight, bias, activation)
    return out


@define_op(_like_values, mutates=("pool",))
def cached_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    rates: Tensor | None,
    delta: bool,
    unit_eps: float | None,
    scale: float,
    pool: Tensor,
    step: Sequence[Tensor],
    offset: int,
) -> Tensor:
    """`recurrence` on a flat batch, with its state kept as `cached_conv` keeps its own."""
    out = v.new_zeros(v.shape)
    for tokens, states in _with_states(pool, Step(*step), offset, recurrence_state_shape(k.shape, v.shape)):
        operands: Any = (x[0, tokens] for x in (q, k, v, decay, strength))
        out[0, tokens] = _recur(states[..., : k.shape[3]], *operands, rates, delta, unit_eps, scale)  # type: ignore
    return out
