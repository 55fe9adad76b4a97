import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autodeploy import custom_ops as ops
from autodeploy.transforms import match_activation, match_moe, prove_tokenwise
from support.graphs import (
    Function,
    apply,
    export,
    export_two_layers,
    only_call,
    op_names,
    outcome,
    randn,
    token_inputs,
    two_layers,
)

EXPERTS, WIDTH, INNER = 4, 16, 24
NOT_A_SUM = "it is not the weighted sum of each token's chosen experts"


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def clamped(h):
    gate, up = h[..., ::2].clamp(max=1.5), h[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def ungated(h):
    return F.relu(h[..., :INNER]).square()


def one_expert(m, e, x):
    return F.linear(m.act(F.linear(x, m.up[e], m.up_bias[e])), m.down[e], m.down_bias[e])


def scattered(ids, weights):
    return weights.new_zeros(weights.shape[0], EXPERTS).scatter(1, ids, weights)


def masked_loop(m, x, ids, weights):
    out = torch.zeros_like(x)
    for e in range(EXPERTS):
        out += (weights * (ids == e)).sum(-1, keepdim=True) * one_expert(m, e, x)
    return out


def scattered_loop(m, x, ids, weights):
    dense = scattered(ids, weights)
    return sum(dense[:, e, None] * one_expert(m, e, x) for e in range(EXPERTS))


def stacked_loop(m, x, ids, weights):
    outputs = torch.stack([m.act(x @ m.up[e].T + m.up_bias[e]) @ m.down[e].T for e in range(EXPERTS)], 1)
    return (outputs * scattered(ids, weights).unsqueeze(-1)).sum(1)


def index_add_loop(m, x, ids, weights):
    out, chosen = torch.zeros_like(x), F.one_hot(ids, EXPERTS).permute(2, 1, 0)
    for e in range(EXPERTS):
        slot, token = torch.where(chosen[e])
        out.index_add_(0, token, one_expert(m, e, x[token]) * weights[token, slot, None])
    return out


def slots_then_experts(m, x, ids, weights):
    out = torch.zeros_like(x)
    for slot in range(ids.shape[1]):
        for e in range(EXPERTS):
            (token,) = torch.where(ids[:, slot] == e)
            out.index_add_(0, token, one_expert(m, e, x[token]) * weights[token, slot, None])
    return out


def index_put_loop(m, x, ids, weights):
    out = x.clone()
    for e in range(EXPERTS):
        token, slot = torch.where(ids == e)
        out[token] += one_expert(m, e, x[token]) * weights[token, slot].unsqueeze(-1)
    return out


def dense_bmm(m, x, ids, weights):
    h = torch.bmm(x.repeat(EXPERTS, 1).view(EXPERTS, -1, WIDTH), m.up.mT) + m.up_bias[:, None]
    y = torch.bmm(m.act(h), m.down.mT) + m.down_bias[:, None]
    return (y * scattered(ids, weights).T[..., None]).sum(0)


def dense_einsum(m, x, ids, weights):
    y = torch.einsum("tei,ehi->teh", m.act(torch.einsum("th,eih->tei", x, m.up)), m.down)
    return torch.einsum("teh,te->th", y, (F.one_hot(ids, EXPERTS) * weights[..., None]).sum(1))


def three_way_einsum(m, x, ids, weights):
    return torch.einsum("te,eti,ehi->th", scattered(ids, weights), m.act(x @ m.up.mT), m.down)


def dense_then_gather(m, x, ids, weights):
    y = torch.einsum("tei,ehi->teh", m.act(torch.einsum("th,eih->tei", x, m.up)), m.down)
    return (y.gather(1, ids[..., None].expand(-1, -1, WIDTH)) * weights[..., None]).sum(1)


def gathered_einsum(m, x, ids, weights):
    h = m.act(torch.einsum("th,tkih->tki", x, m.up[ids]) + m.up_bias[ids])
    return torch.einsum("tkh,tk->th", torch.einsum("tki,tkhi->tkh", h, m.down[ids]) + m.down_bias[ids], weights)


def gathered_bmm(m, x, ids, weights):
    flat, k = ids.flatten(), ids.shape[1]
    h = m.act(torch.bmm(m.up[flat], x.repeat_interleave(k, 0).unsqueeze(-1)).squeeze(-1))
    y = torch.bmm(h.unsqueeze(1), m.down[flat].mT).squeeze(1)
    return (y * weights.reshape(-1, 1)).view(-1, k, WIDTH).sum(1)


def grouped(m, x, ids, weights):
    experts, order = ids.flatten().sort()
    ends = torch.histc(experts.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    token = order // ids.shape[1]
    h = m.act(F.grouped_mm(x[token], m.up.mT, offs=ends) + m.up_bias[experts])
    y = F.grouped_mm(h, m.down.mT, offs=ends) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, token, y)


SPELLINGS = [
    *(masked_loop, scattered_loop, stacked_loop, index_add_loop, index_put_loop, dense_bmm, dense_einsum),
    slots_then_experts,
    *(three_way_einsum, dense_then_gather, gathered_einsum, gathered_bmm),
]


def layer(mix, act=swiglu, k=2, choices=EXPERTS, **members):
    def forward(m, x):
        flat = x.view(-1, WIDTH)
        weights, ids = F.linear(flat, m.router).softmax(-1).topk(k)
        return mix(m, flat, ids, weights / (weights.sum(-1, keepdim=True) + 0.1)).view(x.shape)

    stacks = {"up": (EXPERTS, 2 * INNER, WIDTH), "down": (EXPERTS, WIDTH, INNER)}
    biases = {"up_bias": (EXPERTS, 2 * INNER), "down_bias": (EXPERTS, WIDTH)}
    return Function(forward, router=(choices, WIDTH), act=act, **stacks, **biases, **members)


def run(module, dynamic=None, passes=match_moe):
    x = randn(2, 5, WIDTH)
    gm = export(module, x, dynamic=dynamic)
    return gm, apply(passes, gm, (x,), *([(randn(3, 7, WIDTH),)] if dynamic else []))


@pytest.mark.parametrize("mix", SPELLINGS)
def test_each_spelling_leaves_only_the_router(mix):
    gm, report = run(layer(mix), dynamic=(0, 1))
    assert outcome(report) == (1, [])
    router = {"linear", "softmax", "topk", "getitem", "sum", "add", "div"}
    assert set(op_names(gm)) - router - {"reshape"} == {"moe"}
    assert op_names(gm).count("linear") == 1
    assert only_call(gm, ops.moe)["activation"] == "silu gated"


@pytest.mark.parametrize("mix", [masked_loop, index_add_loop, dense_bmm, gathered_einsum, gathered_bmm])
@pytest.mark.parametrize(
    ("act", "k", "expected"), [(clamped, 3, "silu gated alpha=1.702 limit=1.5 shift=1.0"), (ungated, 1, "relu2")]
)
def test_other_activations_and_counts_with_static_shapes(mix, act, k, expected):
    gm, report = run(layer(mix, act, k))
    assert outcome(report) == (1, [])
    assert only_call(gm, ops.moe)["activation"] == expected


@pytest.mark.parametrize("mix", SPELLINGS)
def test_weights_in_the_wrong_slots_miss(mix):
    def crossed(m, x, ids, weights):
        return mix(m, x, ids[:, [0, 0]], weights)

    assert outcome(run(layer(crossed))[1]) == (0, [NOT_A_SUM])


@pytest.mark.parametrize("k", [1, 2])
def test_grouped_mm(k):
    module, x = layer(grouped, k=k).bfloat16(), randn(2, 5, WIDTH).bfloat16()  # the op exports in no other dtype
    gm = export(module, x, dynamic=(0, 1))
    expected = module.float()(x.float())
    assert outcome(match_moe(gm)) == (1, [])
    assert "_grouped_mm" not in op_names(gm)
    torch.testing.assert_close(gm.float()(x.float()), expected)


def test_grouped_mm_of_unsorted_rows_misses():
    def unsorted(m, x, ids, weights):
        ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        h = m.act(F.grouped_mm(x.repeat_interleave(2, 0), m.up.mT, offs=ends))
        return (F.grouped_mm(h, m.down.mT, offs=ends).view(-1, 2, WIDTH) * weights[..., None]).sum(1)

    gm = export(layer(unsorted).bfloat16(), randn(2, 5, WIDTH).bfloat16())
    assert outcome(match_moe(gm)) == (0, [NOT_A_SUM])


class MLP(nn.Module):
    def __init__(self, inner=INNER):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.gate(x)) * self.up(x))


def modules_and_shared(m, x, ids, weights):
    out = m.shared(x) * torch.sigmoid(F.linear(x, m.shared_gate))
    for e, expert in enumerate(m.experts):
        out = out + expert(x) * scattered(ids, weights)[:, e : e + 1]
    return out


def with_modules(mix, sizes=(INNER,) * EXPERTS):
    torch.manual_seed(0)
    return layer(mix, experts=nn.ModuleList(map(MLP, sizes)), shared=MLP(), shared_gate=(1, WIDTH))


@pytest.mark.parametrize("passes", [[match_moe], [match_activation, match_moe]])
@pytest.mark.parametrize("mix", [modules_and_shared, lambda m, x, *route: dense_einsum(m, x, *route) + m.shared(x)])
def test_a_shared_expert_stays_beside_the_op(mix, passes):
    gm, report = run(with_modules(mix), passes=passes)
    assert outcome(report) == (1, [])
    assert op_names(gm).count("gelu") + op_names(gm).count("activate") == 1


def test_probabilities_masked_by_an_argmax():
    def switch(m, x):
        probabilities = F.linear(x, m.router).softmax(-1)
        best = probabilities.argmax(-1)
        return sum((probabilities[..., e] * (best == e))[..., None] * one_expert(m, e, x) for e in range(EXPERTS))

    module = layer(None)
    module.function = switch
    assert outcome(run(module, dynamic=(0, 1))[1]) == (1, [])


def test_stacked_layers_match_one_each_and_are_tokenwise():
    blocks = nn.ModuleList([layer(index_add_loop), layer(dense_bmm), layer(masked_loop)])

    def forward(m, ids):
        h = F.embedding(ids, m.table)
        for block in m.blocks:
            h = h + block(h)
        return h

    ids = token_inputs(9)[0]
    gm = export(Function(forward, table=(256, WIDTH), blocks=blocks), ids, dynamic=(1,))
    assert outcome(apply(match_moe, gm, (ids,))) == (3, [])
    prove_tokenwise(gm)


def scaled_input(m, x, ids, weights):
    rows = x * scattered(ids, weights).T[..., None]
    return (m.act(rows @ m.up.mT) @ m.down.mT).sum(0)


def capacity(m, x, ids, weights):
    chosen = F.one_hot(ids, EXPERTS)
    rank = (chosen.sum(1).cumsum(0)[:, None] * chosen).sum(-1)
    y = torch.einsum("tki,tkhi->tkh", m.act(torch.einsum("th,tkih->tki", x, m.up[ids])), m.down[ids])
    return (y * weights[..., None] * (rank <= 100)[..., None]).sum(1)


def leaking(m, x, ids, weights):
    h = m.act(torch.einsum("th,tkih->tki", x, m.up[ids]))
    return (torch.einsum("tki,tkhi->tkh", h, m.down[ids]) * weights[..., None]).sum(1) + h.mean()


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (lambda: layer(scaled_input), NOT_A_SUM),
        (lambda: layer(masked_loop, choices=6), "its router chooses among 6 experts, but it has 4"),
        (lambda: layer(dense_bmm, lambda h: torch.tanh(h[..., :INNER])), "it is none of silu"),
        (lambda: with_modules(modules_and_shared, (8, 8, 8, 16)), "its experts differ in size"),
        (lambda: layer(leaking), "its inner value `mul` is also used by `mean`"),
    ],
)
def test_near_misses(module, reason):
    matches, (given,) = outcome(run(module())[1])
    assert matches == 0
    assert given.startswith(reason)


def test_a_capacity_that_the_example_never_reaches_still_applies():
    x = randn(2, 5, WIDTH)
    gm = export(layer(capacity), x, dynamic=(0, 1))
    report = apply(match_moe, gm, (x,), (randn(8, 50, WIDTH),))
    assert outcome(report) == (0, ["its `le` may drop tokens, at a capacity or a threshold"])


@pytest.mark.parametrize(("model_type", "count"), [("qwen2_moe", 2), ("gpt_oss", 2)])
def test_experts_interface(model_type, count):
    gm = export_two_layers(model_type)
    assert outcome(apply(match_moe, gm, token_inputs())) == (count, [])
    assert "expert_linear" not in op_names(gm)


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_transformers_own_experts_code(implementation):
    block = two_layers("mixtral", experts_implementation=implementation).model.layers[0].mlp.bfloat16()
    x = randn(2, 5, 64).bfloat16()
    gm = export(block, x, dynamic=(0, 1))
    assert outcome(apply(match_moe, gm, (x,), atol=2**-6, rtol=2**-6)) == (1, [])
