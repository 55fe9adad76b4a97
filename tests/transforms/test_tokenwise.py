import re

import pytest
import torch
import torch.nn.functional as F

from autodeploy import UnsupportedModelError
from autodeploy.transforms import match_attention, prove_tokenwise
from support.graphs import Function, export, outcome, token_inputs


def prove(function):
    """`function(m, h, positions)` runs in the module `block`, on h of shape (1, tokens, 8)."""
    block = Function(function, table=(1, 64, 8), state=torch.zeros(8))
    model = Function(lambda m, ids, at: m.block(F.embedding(ids, m.table), at), table=(256, 8), block=block)
    gm = export(model, *token_inputs(6), dynamic=(1,))
    match_attention(gm)
    return prove_tokenwise(gm)


def attend(h, **options):
    heads = h.unflatten(2, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, h, at: F.layer_norm(h, (8,)).softmax(-1).cumsum(2),
        lambda m, h, at: h.view(-1, 4).sum(-1).view(1, -1, 2),
        lambda m, h, at: h + m.table.gather(1, at[..., None].expand(-1, -1, 8)),
        lambda m, h, at: h[:, :, [3, 1]],
        lambda m, h, at: attend(h, is_causal=True),
    ],
)
def test_accepted(function):
    assert outcome(prove(function)) == (0, [])


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda m, h, at: h.cumsum(1), "cumsum", "mixes tokens"),
        (lambda m, h, at: h - h.mean(1, keepdim=True), "mean", "mixes tokens"),
        (lambda m, h, at: h.roll(1, 1), "roll", "mixes tokens"),
        (lambda m, h, at: h + h[:, [0]], "index", "mixes tokens"),
        (lambda m, h, at: h.view(8, -1), "reshape", "mixes tokens"),
        (lambda m, h, at: h + torch.arange(h.shape[1])[:, None], "arange", "uses the sequence length"),
        (lambda m, h, at: h + m.table.gather(2, at[..., None] % 8), "gather", "uses the sequence length"),
        (lambda m, h, at: h @ h.mT, "matmul", "relates tokens to other tokens"),
        (lambda m, h, at: attend(h), "attention", "is not plain causal or sliding-window attention"),
        (lambda m, h, at: F.avg_pool1d(h.mT, 3, 1, 1), "avg_pool1d", "is not known to treat each token alone"),
        (lambda m, h, at: h + torch.randn(8), "randn", "draws random numbers"),
        (lambda m, h, at: h + m.state.add_(1), "add_", "keeps state between calls"),
    ],
)
def test_a_refusal_names_the_module_and_the_op(function, op, reason):
    with pytest.raises(UnsupportedModelError, match=re.escape(f"`{op}` in block {reason}")):
        prove(function)
