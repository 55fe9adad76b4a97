"""Hand-written attention, for the tests of its passes."""

import torch

from autodeploy.transforms import match_attention
from support.graphs import apply, export, randn

HEADS, SIZE = 4, 8
SCALE = SIZE**-0.5
LOWEST = torch.finfo(torch.float32).min


def operands(batch=2, tokens=6, kv_heads=HEADS):
    """Each is (batch, tokens, heads, size)."""
    return tuple(randn(batch, tokens, heads, SIZE, seed=seed) for seed, heads in enumerate((HEADS, kv_heads, kv_heads)))


def head_major(function):
    def wrapped(q, k, v, *rest):
        return function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *rest).transpose(1, 2)

    return wrapped


def editing(edit):
    """Attention whose scores go through `edit(scores, *extra inputs)`."""
    return head_major(lambda q, k, v, *rest: edit(q @ k.mT * SCALE, *rest).softmax(-1) @ v)


def run(function, kv_heads=HEADS, dynamic=(0, 1), longer=11):
    inputs = operands(kv_heads=kv_heads)
    gm = export(function, *inputs, dynamic=dynamic)
    return gm, apply(match_attention, gm, inputs, *([operands(3, longer, kv_heads)] if dynamic else []))


def ones(s):
    return torch.ones(s.shape[-1], s.shape[-1], dtype=torch.bool)


def filled_in_place(s):
    mask, positions = torch.full(s.shape[-2:], LOWEST), torch.arange(s.shape[-1])
    mask.masked_fill_(positions < (positions + 1).view(-1, 1), 0)
    return s + mask[None, None].expand(s.shape[0], 1, -1, -1)
