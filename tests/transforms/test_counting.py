"""Positions that a model counts for itself, and ALiBi."""

import pytest
import torch
import torch.nn.functional as F

from autodeploy import UnsupportedModelError
from autodeploy import custom_ops as ops
from autodeploy.transforms import match_attention, match_positions, prove_tokenwise
from support.attention import HEADS, editing, operands
from support.graphs import Function, apply, export, only_call, outcome, token_inputs

SLOPES = 2.0 ** -torch.arange(1, HEADS + 1)[:, None, None]


def counted(encode):
    def forward(m, ids, positions):
        torch._check(ids.shape[1] == positions.shape[1])
        torch._check(ids.shape[1] <= 30)
        return F.embedding(ids, m.table) + encode(m.table, ids, ids.shape[1])

    gm = export(Function(forward, table=(256, 4)), *token_inputs(5), dynamic=(1,))
    return gm, apply(match_positions, gm, token_inputs(9))


@pytest.mark.parametrize(
    "encode",
    [
        lambda table, ids, length: table[torch.arange(2, 2 + length)],
        lambda table, ids, length: table[3 : 3 + length],
        lambda table, ids, length: table[torch.ones_like(ids).cumsum(1) - 1],
        lambda table, ids, length: table[(ids > 99).cumsum(1)],
    ],
)
def test_counts_from_the_start_become_positions(encode):
    gm, report = counted(encode)
    assert outcome(report) == (1, [])
    prove_tokenwise(gm)


@pytest.mark.parametrize(
    ("encode", "reason"),
    [
        (lambda table, ids, length: table[-length:], "it counts back from the sequence's end"),
        (lambda table, ids, length: table[ids].cumsum(1), "it sums something other than flags over the tokens"),
    ],
)
def test_other_counts_miss_and_are_refused(encode, reason):
    gm, report = counted(encode)
    assert outcome(report) == (0, [reason])
    with pytest.raises(UnsupportedModelError):
        prove_tokenwise(gm)


@pytest.mark.parametrize(
    ("bias", "is_alibi"),
    [
        (lambda at: SLOPES * (at - at[:, None]), True),
        (lambda at: SLOPES * (at - at[:, None]).clamp(min=-50), False),
        (lambda at: SLOPES * at * at, False),
        (lambda at: SLOPES * at / at.shape[0], False),
    ],
)
def test_only_a_straight_bias_becomes_slopes(bias, is_alibi):
    def edit(scores):
        at = torch.arange(scores.shape[-1])
        return (scores + bias(at)).masked_fill(at > at[:, None], -torch.inf)

    gm = export(editing(edit), *operands(1), dynamic=(1,))
    assert outcome(apply(match_attention, gm, operands(1, 70), atol=1e-4, rtol=0)) == (1, [])
    call = only_call(gm, ops.attention)
    assert (call["slopes"] is not None, call["mask"] is None) == (is_alibi, is_alibi)
