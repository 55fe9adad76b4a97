"""Choosing each sequence's next token."""

from enum import IntEnum

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import define_op, widen


class Draw(IntEnum):
    """The columns of `draws`, which has a float64 line for each line of logits."""

    TEMPERATURE = 0  # 0: greedy
    TOP_K = 1  # 0: off
    TOP_P = 2
    MIN_P = 3
    SEED = 4  # below 2**SEED_BITS
    POSITION = 5  # of the token that the logits come from
    ROW = 6  # where in `last_tokens` the choice goes
    TARGET = 7  # a prompt token to score instead, or -1


SEED_BITS = 52
NOT_FINITE = -1
"""In place of a token, when the logits hold NaN or +inf, or nothing but -inf."""


@define_op(lambda logits, *_: logits.new_empty(len(logits), dtype=torch.int64), mutates=("last_tokens",))
def sample(logits: Tensor, draws: Tensor, last_tokens: Tensor) -> Tensor:
    """A token for each line: temperature, then top-k, top-p and min-p. Tokens with equal logits stay or go together.

    The choice depends on the line's logits, seed and position alone.
    """
    best, tokens = logits.max(-1)
    finite = best.isfinite()
    lines = (finite & (draws[:, Draw.TEMPERATURE] > 0)).nonzero()[:, 0]
    if len(lines):
        tokens[lines] = _draw(widen(logits[lines]) - best[lines, None], draws[lines])
    last_tokens[draws[:, Draw.ROW].long()] = tokens
    return tokens.where(finite, NOT_FINITE)


def _draw(logits: Tensor, draws: Tensor) -> Tensor:
    """Top-p by rejection, with no sort: a token outside the nucleus rules out all that are no likelier."""
    temperature, top_k, top_p, min_p, seed, position = draws[:, : Draw.ROW, None].unbind(1)
    mass = (logits / temperature.to(logits.dtype)).exp()
    if most := int(top_k.max()):
        kth = logits.topk(min(most, logits.shape[1])).values
        mass *= (top_k == 0) | (logits >= kth.gather(1, top_k.long().clamp(1, kth.shape[1]) - 1))
    nucleus = (mass.sum(-1, keepdim=True) * top_p).where(top_p < 1, torch.inf)
    mass *= mass >= min_p.to(mass.dtype)
    counter = _mix(_mix(seed.long()) + position.long())
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    lines = torch.arange(len(logits), device=logits.device)
    while len(lines):
        counter = _mix(counter + 1)
        ends = mass.cumsum(-1, dtype=torch.float64)
        uniform = (counter & (2**SEED_BITS - 1)).double() / 2**SEED_BITS
        choice = torch.searchsorted(ends, uniform * ends[:, -1:], right=True)
        tokens[lines] = choice[:, 0]
        mass *= logits > logits.gather(1, choice)
        again = (mass.sum(-1, keepdim=True) >= nucleus)[:, 0]
        lines, logits, mass, nucleus, counter = (x[again] for x in (lines, logits, mass, nucleus, counter))
    return tokens


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. The masks make the signed shifts logical."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x ^ (x >> 31 & (2**33 - 1))
