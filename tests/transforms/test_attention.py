import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autodeploy import custom_ops as ops
from autodeploy.compile.pipeline import PIPELINE
from autodeploy.transforms import match_attention, prove_tokenwise, shape
from support.attention import HEADS, SCALE, SIZE, editing, filled_in_place, head_major, ones, operands, run
from support.graphs import Function, apply, export, export_two_layers, only_call, op_names, outcome, randn, token_inputs


@head_major
def flattened(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)) / math.sqrt(SIZE)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(q.shape)


@head_major
def with_baddbmm(q, k, v):
    blank = q.new_empty(q.shape[0] * HEADS, q.shape[2], q.shape[2])
    scores = torch.baddbmm(blank, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=SCALE)
    return scores.unflatten(0, q.shape[:2]).softmax(-1) @ v


def einsum(first, axis, second):
    return lambda q, k, v: torch.einsum(second, (torch.einsum(first, q, k) * SCALE).softmax(axis), v)


SPELLINGS = {
    "matmul": editing(lambda s: s),
    "scale on queries": head_major(lambda q, k, v: ((q * SCALE) @ k.mT).softmax(-1) @ v),
    "scale on both": head_major(lambda q, k, v: ((q / SIZE**0.25) @ (k.mT / SIZE**0.25)).softmax(3) @ v),
    "scale as a tensor": head_major(lambda q, k, v: (q @ k.mT / torch.tensor(8.0).sqrt()).softmax(-1) @ v),
    "maximum subtracted": editing(lambda s: s - s.amax(-1, keepdim=True)),
    "transposed scores": head_major(lambda q, k, v: (v.mT @ (k @ q.mT * SCALE).softmax(-2)).mT),
    "bmm": flattened,
    "baddbmm": with_baddbmm,
    "einsum": einsum("bqhd,bkhd->bhqk", -1, "bhqk,bkhd->bqhd"),
    "einsum, heads last": einsum("bihd,bjhd->bijh", 2, "bijh,bjhd->bihd"),
    "einsum with ellipsis": head_major(einsum("...id, ...jd -> ...ij", -1, "...ij, ...jd -> ...id")),
    "builtin": head_major(F.scaled_dot_product_attention),
    "builtin with a scale": head_major(lambda q, k, v: F.scaled_dot_product_attention(q * SCALE, k, v, scale=1.0)),
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, (0, 1)) for name in SPELLINGS), ("matmul", None), ("bmm", None), ("builtin", None)]
)
def test_each_spelling_becomes_the_op_alone(name, dynamic):
    gm, report = run(SPELLINGS[name], dynamic=dynamic)
    assert outcome(report) == (1, [])
    assert op_names(gm) == ["attention"]
    call = only_call(gm, ops.attention)
    assert (call["scale"], call["causal"], call["mask"]) == (pytest.approx(SCALE), False, None)


def expanded(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(batch, heads, HEADS // heads, tokens, size).reshape(batch, HEADS, tokens, size)


def repeating(repeat):
    return head_major(lambda q, k, v: (q @ repeat(k).mT).softmax(-1) @ repeat(v))


def grouped_einsum(q, k, v):
    scores = torch.einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (2, 2)), k)
    return torch.einsum("bgrqk,bkgd->bqgrd", scores.softmax(-1), v).flatten(2, 3)


@pytest.mark.parametrize(
    ("function", "kv_heads", "kept"),
    [
        (repeating(expanded), 2, 2),
        (repeating(lambda x: x.repeat_interleave(2, 1)), 2, 2),
        (repeating(lambda x: x), 1, 1),
        (repeating(lambda x: x.repeat(1, HEADS, 1, 1)), 1, 1),
        (grouped_einsum, 2, 2),
        (head_major(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)), 2, 2),
        (head_major(lambda q, k, v: F.scaled_dot_product_attention(q, expanded(k), expanded(v))), 2, 2),
        (lambda q, k, v: flattened(q, k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)), 2, 2),
        # These order the heads 0, 1, 0, 1, which the op does not.
        (repeating(lambda x: x.repeat(1, 2, 1, 1)), 2, HEADS),
        (repeating(lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)), 2, HEADS),
    ],
)
def test_repeated_heads(function, kv_heads, kept):
    gm, report = run(function, kv_heads)
    call = only_call(gm, ops.attention)
    assert outcome(report) == (1, [])
    assert (shape(call["k"])[2], shape(call["v"])[2]) == (kept, kept)


def test_soft_cap():
    gm, report = run(editing(lambda s: 0.5 * torch.tanh(s / 0.5)))
    call = only_call(gm, ops.attention)
    assert (outcome(report), call["softcap"], call["scale"]) == ((1, []), 0.5, pytest.approx(SCALE))


def test_a_learned_temperature_moves_to_the_queries():
    module = Function(lambda m, *qkv: editing(lambda s: s * m.temperature)(*qkv), temperature=(HEADS, 1, 1))
    gm, report = run(module)
    assert outcome(report) == (1, [])
    assert only_call(gm, ops.attention)["q"].target is torch.ops.aten.mul.Tensor


def test_one_head_without_a_head_axis_and_other_lengths_and_widths():
    inputs = randn(2, 3, SIZE), randn(2, 7, SIZE, seed=1), randn(2, 7, 5, seed=2)
    gm = export(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *inputs)
    assert outcome(apply(match_attention, gm, inputs)) == (1, [])


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_module(need_weights):
    module = Function(lambda m, x: m.inner(x, x, x, need_weights=need_weights)[0], inner=nn.MultiheadAttention(32, 4))
    gm = export(module, randn(6, 2, 32), dynamic=(0, 1))
    assert outcome(apply(match_attention, gm, (randn(9, 3, 32),))) == (1, [])


def test_half_precision_with_scores_in_float32():
    function = head_major(lambda q, k, v: (q.float() @ k.float().mT * SCALE).softmax(-1).to(v.dtype) @ v)
    inputs = tuple(x.bfloat16() for x in operands())
    gm = export(function, *inputs)
    # The op does not round the weights, so the results differ by a unit in the last place.
    assert outcome(apply(match_attention, gm, inputs, atol=2**-7, rtol=2**-7)) == (1, [])
    assert op_names(gm) == ["attention"]


@head_major
def leaking(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.amax()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (head_major(lambda q, k, v: (q @ k.mT).softmax(-2) @ v), "its softmax is not over the keys"),
        (einsum("bqhd,bkhd->bhqk", 1, "bhqk,bkhd->bqhd"), "its softmax is not over the keys"),
        (leaking, "its inner value `softmax` is also used by `amax`"),
        (editing(torch.relu), "its scores go through `relu`, which is no scale, soft cap or mask"),
        (editing(lambda s: s.masked_fill(~ones(s).tril(), 0)), "it sets some scores to 0, which does not hide them"),
        (editing(lambda s: -1 * s.masked_fill(~ones(s).tril(), -1e9)), "it sets some scores to 1e+09, which does not"),
        (editing(lambda s: s * ones(s).tril()), "it scales each key's score"),
        (editing(lambda s: torch.tanh(filled_in_place(s))), "its mask comes before its soft cap"),
        (einsum("bqhd,bkhe->bhqk", -1, "bhqk,bkhd->bqhd"), "its products do not pair queries with keys"),
    ],
)
def test_near_misses(function, reason):
    matches, reasons = outcome(run(function, dynamic=None)[1])
    assert matches == 0
    assert [given[: len(reason)] for given in reasons] == [reason]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.1) @ v,
    ],
)
def test_dropout_misses(function):
    assert outcome(match_attention(export(function, *operands()))) == (0, ["it drops attention weights at random"])


@pytest.mark.parametrize("model_type", ["gemma2", "gptj", "falcon", "xglm"])
def test_models_with_and_without_the_interface_become_tokenwise(model_type):
    gm = export_two_layers(model_type)
    assert outcome(apply(PIPELINE[: PIPELINE.index(match_attention) + 1], gm, token_inputs())) == (2, [])
    assert "permute" not in op_names(gm)[op_names(gm).index("attention") :][:2]
    prove_tokenwise(gm)
