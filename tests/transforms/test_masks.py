import math

import pytest
import torch
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.transforms import match_attention
from support.attention import LOWEST, editing, filled_in_place, head_major, ones, operands, run
from support.graphs import Function, apply, export, only_call, op_names, outcome


def distance(s):
    positions = torch.arange(s.shape[-1])
    return positions[:, None] - positions


CAUSAL = {
    "masked_fill": (lambda s: s.masked_fill(~ones(s).tril(), -math.inf), None),
    "where": (lambda s: torch.where(distance(s) >= 0, s, torch.tensor(-1e9)), None),
    "additive": (lambda s: s + torch.full(s.shape[-2:], -math.inf).triu(1), None),
    "stacked": (lambda s: s + torch.hstack([s.new_zeros(s.shape[-1], 0), -1e9 * ones(s).triu(1)]), None),
    "scaled after": (lambda s: (s + (1 - ones(s).tril().float()) * -1e5) / 2, None),
    "filled in place": (filled_in_place, None),
    "clamped": (lambda s: torch.max(filled_in_place(s), torch.tensor(LOWEST)), None),
    "band": (lambda s: s.masked_fill(ones(s).tril().triu(-2).logical_not(), LOWEST), 3),
    "two masks": (lambda s: s.masked_fill(distance(s) < 0, -1e4).masked_fill(distance(s).abs() > 3, -1e4), 4),
}


@pytest.mark.parametrize("dynamic", [None, (0, 1)])
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_and_sliding_masks_become_options(name, dynamic):
    edit, window = CAUSAL[name]
    gm, report = run(editing(edit), dynamic=dynamic)
    call = only_call(gm, ops.attention)
    assert (outcome(report), op_names(gm)) == ((1, []), ["attention"])
    assert (call["causal"], call["window"], call["mask"]) == (True, window, None)


@pytest.mark.parametrize("window", [40, 100_000])
def test_a_window_far_longer_than_the_example(window):
    gm, _ = run(editing(lambda s: torch.where((distance(s) >= 0) & (distance(s) < window), s, LOWEST)), longer=50)
    assert only_call(gm, ops.attention)["window"] == window


@pytest.mark.parametrize("builtin", [{"is_causal": True}, {}])
def test_causal_builtin(builtin):
    def function(q, k, v):
        mask = None if builtin else torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, mask, **builtin)

    gm, report = run(head_major(function))
    assert (outcome(report), op_names(gm), only_call(gm, ops.attention)["causal"]) == ((1, []), ["attention"], True)


def with_buffer(mask):
    def forward(m, q, k, v):
        tokens = q.shape[1]
        return editing(lambda s: s.masked_fill(m.mask[:, :, :tokens, :tokens] == 0, -math.inf))(q, k, v)

    return Function(forward, mask=mask[None, None])


@pytest.mark.parametrize(("reach", "window"), [(32, None), (19, 20)])
def test_a_mask_in_a_buffer(reach, window):
    gm, _ = run(with_buffer(torch.ones(32, 32).tril().triu(-reach)), longer=30)
    call = only_call(gm, ops.attention)
    assert (call["causal"], call["window"], call["mask"]) == (True, window, None)


def test_a_buffer_that_is_causal_only_at_the_start_stays_a_mask():
    mask = torch.ones(32, 32).tril()
    mask[25, 3] = 0
    gm, _ = run(with_buffer(mask), longer=30)
    assert only_call(gm, ops.attention)["causal"] is False


def test_a_buffer_that_a_checkpoint_will_overwrite_stays_a_mask():
    gm = export(with_buffer(torch.ones(32, 32).tril()), *operands())
    gm.meta["loaded"] = {"mask"}
    assert outcome(apply(match_attention, gm, operands())) == (1, [])
    assert only_call(gm, ops.attention)["causal"] is False


def chunked(s):
    chunk = torch.arange(s.shape[-1]) // 8
    return torch.where((distance(s) >= 0) & (chunk[:, None] == chunk), s, -math.inf)


NEARLY_CAUSAL = {
    "sees one ahead": lambda s: s.masked_fill(~ones(s).tril(1), -math.inf),
    "sees the future": lambda s: s.masked_fill(~ones(s).triu(), -math.inf),
    "does not see itself": lambda s: s.masked_fill(ones(s).triu(), -1e4),
    "chunks longer than the example": chunked,
    "a prefix always seen": lambda s: torch.where((distance(s) >= 0) | (torch.arange(s.shape[-1]) < 2), s, LOWEST),
    "a window of half the length": lambda s: torch.where(ones(s).tril() & (distance(s) < s.shape[-1] // 2), s, LOWEST),
    "a mild penalty": lambda s: s - 5 * ones(s).triu(1).float(),
    "a slope": lambda s: s.masked_fill(distance(s) < 0, -math.inf) - 0.1 * distance(s),
    "a boolean added": lambda s: s + ones(s).tril(),
}


@pytest.mark.parametrize("name", NEARLY_CAUSAL)
def test_other_constant_masks_are_passed_on(name):
    gm, report = run(editing(NEARLY_CAUSAL[name]), longer=20)
    call = only_call(gm, ops.attention)
    assert (outcome(report), call["causal"]) == ((1, []), False)
    assert call["mask"] is not None


def builtin_with(make_mask):
    return head_major(lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, make_mask(keep)))


@pytest.mark.parametrize(
    "function",
    [
        editing(lambda s, keep: s.masked_fill(~keep, -1e4)),
        editing(lambda s, keep: torch.where(keep & ones(s).tril(), s, LOWEST)),
        editing(lambda s, keep: s + keep.logical_not() * LOWEST),
        builtin_with(lambda keep: keep),
        builtin_with(lambda keep: torch.where(keep, 0.5, -math.inf)),
    ],
)
def test_padding_masks_with_a_sequence_that_is_all_padding(function):
    keep = (torch.arange(6) < torch.tensor([[4], [0]]))[:, None, None]
    gm = export(function, *operands(), keep)
    assert outcome(apply(match_attention, gm, (*operands(), keep))) == (1, [])
    assert only_call(gm, ops.attention)["causal"] is False
