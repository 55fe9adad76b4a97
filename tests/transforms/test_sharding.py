"""The sharding passes, with every rank's graph run in one process."""

import pytest
import torch
import torch.nn.functional as F

from autodeploy import OptionError
from autodeploy import custom_ops as ops
from autodeploy.custom_ops import collectives
from autodeploy.custom_ops.registry import define_op, like_first
from autodeploy.transforms import (
    apply_sharding,
    copy_graph,
    fuse_all_reduces,
    fuse_allreduce_residual_rms_norm,
    fuse_linear_allreduce,
    fuse_residual_norm,
    in_lockstep,
    match_activation,
    run_passes,
    shape,
    shard_bmm,
    shard_ep,
    shard_tp,
)
from autodeploy.transforms.graph import LINEAR, arguments, calls, op_name
from support.graphs import Function, export, outcome, randn

X = randn(1, 5, 12)


def exported(function, x=X, **members):
    return export(Function(function, **members), x, dynamic=(x.ndim - 2,))


def ranks_of(gm, *passes, x=X):
    """Each rank's graph, after checking that all compute what `gm` does, at another length too."""
    size = gm.meta["sharding"].world_size
    graphs = [copy_graph(gm) for _ in range(size)]
    for rank, own in enumerate(graphs):
        apply_sharding(own, rank=rank)
        run_passes(own, passes)
    for inputs in (x, x[..., :2, :]):
        for got in in_lockstep(size, lambda rank, inputs=inputs: graphs[rank](inputs)):
            torch.testing.assert_close(got, gm(inputs), atol=2e-5, rtol=1e-5)
    return graphs


def collectives_of(gm):
    return [op_name(node) for node in calls(gm, *collectives.COLLECTIVES)]


def weight_shapes(gm):
    return [shape(arguments(node)["weight"]) for node in calls(gm, LINEAR)]


def mlp(m, x):
    gate, up = F.linear(x, m.up, m.up_bias).chunk(2, -1)
    return F.linear(F.silu(gate) * up, m.down, m.down_bias)


MLP = {"up": (20, 12), "up_bias": (20,), "down": (12, 10), "down_bias": (12,)}


@pytest.mark.parametrize("recognised", [False, True])
def test_a_fused_gate_and_up_splits_segment_by_segment_and_adds_its_bias_once(recognised):
    gm = exported(lambda m, x: x + mlp(m, x), **MLP)
    run_passes(gm, [match_activation] * recognised)
    assert outcome(shard_tp(gm, world_size=3)) == (1, [])
    graphs = ranks_of(gm)
    assert [weight_shapes(own) for own in graphs] == [[(8, 12), (12, 4)], *[[(6, 12), (12, 3)]] * 2]
    assert collectives_of(graphs[0]) == ["all_reduce"]


def attention_block(heads, kv_heads, between=lambda m, q, k: (q, k), **members):
    def forward(m, x):
        q, k, v = F.linear(x, m.qkv).split([4 * heads, 4 * kv_heads, 4 * kv_heads], -1)
        q, k, v = (y.unflatten(2, (-1, 4)) for y in (*between(m, q, k), v))
        return F.linear(ops.attention(q, k, v, 0.5, sinks=m.sinks, slopes=m.slopes).flatten(2), m.out)

    sizes = {"qkv": (4 * (heads + 2 * kv_heads), 12), "out": (12, 4 * heads), "sinks": (heads,)}
    members["slopes"] = (heads,)
    return exported(forward, **sizes, **members)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "expected"),
    [(9, 3, [(6, 2), (3, 1)]), (4, 1, [(2, 1), (2, 1)]), (6, 2, [(2, 1), (1, 1), (3, 1)])],
)
def test_heads_go_with_their_kv_heads(heads, kv_heads, expected):
    gm = attention_block(heads, kv_heads)
    assert outcome(shard_tp(gm, world_size=len(expected))) == (1, [])
    for own, (own_heads, own_kv_heads) in zip(ranks_of(gm), expected, strict=True):
        assert weight_shapes(own) == [(4 * (own_heads + 2 * own_kv_heads), 12), (12, 4 * own_heads)]


def test_one_kv_head_picked_by_index_from_a_fused_product():
    def forward(m, x):
        heads = F.linear(x, m.qkv).unflatten(2, (6, 4))
        return F.linear(ops.attention(heads[:, :, :-2], heads[:, :, [-2]], heads[:, :, [-1]], 0.5).flatten(2), m.out)

    gm = exported(forward, qkv=(24, 12), out=(12, 16))
    assert outcome(shard_tp(gm, world_size=2)) == (1, [])
    assert weight_shapes(ranks_of(gm)[1]) == [(16, 12), (12, 8)]


def test_a_norm_over_all_heads_counts_a_replicated_head_once():
    def normed(m, q, k):
        return ops.rms_norm(q, m.q_gain, 1e-6), ops.rms_norm(k, m.k_gain, 1e-6)

    gm = attention_block(4, 2, normed, q_gain=(16,), k_gain=(8,))
    shard_tp(gm, world_size=3)
    assert collectives_of(ranks_of(gm, fuse_all_reduces)[0]) == ["all_reduce"] * 2


@define_op(like_first)
def stranger(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, -1)


@pytest.mark.parametrize(
    ("between", "size", "reason"),
    [
        (lambda m, q, k: (q, k), 5, "it has fewer heads (4) than there are ranks"),
        (lambda m, q, k: (stranger(q), k), 2, "`stranger` has no rule for being split"),
        (lambda m, q, k: (q.softmax(-1), k), 2, "`softmax` reads across the axis that would be split"),
        (lambda m, q, k: (q, k * q.sum(-1, keepdim=True)), 2, "`slice` is also read whole, by `sum`"),
    ],
)
def test_what_is_not_understood_stays_replicated_and_says_why(between, size, reason):
    gm = attention_block(4, 2, between)
    assert outcome(shard_tp(gm, world_size=size)) == (0, [reason] * 2)
    assert not gm.meta["sharding"].cuts


def test_a_tensor_argument_that_the_rule_does_not_name_keeps_attention_whole():
    def forward(m, x):
        q = F.linear(x, m.q).unflatten(2, (3, 4))
        return F.linear(ops.attention(q, q, q, 0.5, mask=m.per_head).flatten(2), m.out)

    report = shard_tp(exported(forward, q=(12, 12), out=(12, 12), per_head=(1, 3, 1, 1)), world_size=3)
    assert not report.matches and report.misses[-1].reason == "`attention` has no rule for being split with `mask`"


def test_a_latent_between_two_products_is_not_worth_a_collective():
    gm = exported(lambda m, x: F.linear(ops.rms_norm(F.linear(x, m.a), None, 1e-6), m.b), a=(8, 12), b=(12, 8))
    assert outcome(shard_tp(gm, world_size=2))[0] == 0


def mixture(m, x):
    experts, shares = ops.route(F.linear(x, m.router), 2, True)
    routed = ops.moe(x, experts, shares, m.ups, m.downs, "silu gated", m.up_biases, m.down_biases)
    return ops.rms_norm(x + (routed + F.linear(x, m.router[:1]).sigmoid() * mlp(m, x)), None, 1e-6)


EXPERTS = {"router": (5, 12), "ups": (5, 12, 12), "downs": (5, 12, 6), "up_biases": (5, 12), "down_biases": (5, 12)}


@pytest.mark.parametrize(("ep_size", "first", "last"), [(1, (5, 12, 2), (5, 12, 1)), (2, (3, 12, 3), (2, 12, 3))])
def test_experts_split_both_ways_and_share_one_sum_with_a_shared_expert(ep_size, first, last):
    gm = exported(mixture, X[0], **EXPERTS, **MLP)
    assert outcome(shard_ep(gm, world_size=4, ep_size=ep_size)) == (1, [])
    shard_tp(gm, world_size=4)
    graphs = ranks_of(gm, fuse_all_reduces, fuse_residual_norm, fuse_allreduce_residual_rms_norm, x=X[0])
    assert [shape(arguments(calls(own, ops.moe)[0])["down"]) for own in graphs[::3]] == [first, last]
    assert collectives_of(graphs[0]) == ["all_reduce_rms_norm"]


def test_an_expert_id_that_no_kernel_wrote_does_no_harm():
    numbers = torch.tensor([-1, 0, 1, -1])
    assert collectives.own_experts(torch.tensor([2, 1, -(2**60), 2**60]), numbers).tolist() == [1, 0, -1, -1]


def test_too_few_experts_fall_back_on_their_features():
    gm = exported(mixture, X[0], **EXPERTS, **MLP)
    assert outcome(shard_ep(gm, world_size=6)) == (0, ["`moe` has fewer experts (5) than there are ranks"])
    shard_tp(gm, world_size=6)
    assert [x.how for x in gm.meta["sharding"].decisions if x.what == "experts"] == ["1 of 6 features"]


def test_a_sum_that_is_squared_or_read_twice_is_not_merged():
    def forward(m, x):
        a, b = mlp(m, x), mlp(m, x.flip(-1))
        return a * a + b

    gm = exported(forward, **MLP)
    shard_tp(gm, world_size=2)
    assert collectives_of(ranks_of(gm, fuse_all_reduces)[0]) == ["all_reduce"] * 2


def test_sums_that_scale_split_values_are_not_merged():
    def forward(m, x):
        g = F.linear(x, m.g).tanh()
        a, b = F.linear(g, m.a) * F.linear(x, m.u).sin(), F.linear(g, m.b) * F.linear(x, m.v).cos()
        return F.linear(a + b, m.down)

    gm = exported(forward, g=(6, 12), a=(1, 6), b=(1, 6), u=(8, 12), v=(8, 12), down=(12, 8))
    assert outcome(shard_tp(gm, world_size=2)) == (2, [])
    ranks_of(gm, fuse_all_reduces)


def test_products_join_their_collectives():
    def forward(m, x):
        return mlp(m, ops.rms_norm(x + mlp(m, x), m.gain, 1e-6))

    gm = exported(forward, gain=(12,), **MLP)
    shard_tp(gm, world_size=2)
    own, _ = ranks_of(gm, fuse_residual_norm, fuse_allreduce_residual_rms_norm, fuse_linear_allreduce)
    assert collectives_of(own) == ["all_reduce_rms_norm", "linear_all_reduce"] and len(calls(own, LINEAR)) == 2


def test_a_chain_of_batched_products_gathers_once():
    x = randn(5, 3, 12)
    gm = exported(lambda m, x: torch.bmm(torch.bmm(x.cumsum(0), m.a).relu(), m.b), x, a=(5, 12, 7), b=(5, 7, 12))
    assert outcome(shard_bmm(copy_graph(gm), world_size=6)) == (
        0,
        ["`bmm` has fewer matrices (5) than there are ranks"] * 2,
    )
    assert outcome(shard_bmm(gm, world_size=2)) == (1, [])
    graphs = ranks_of(gm, x=x)
    assert [[shape(node)[0] for node in calls(own, torch.ops.aten.bmm)] for own in graphs] == [[3, 3], [2, 2]]
    assert collectives_of(graphs[0]) == ["all_gather"]


def test_a_tied_odd_vocabulary():
    ids = torch.arange(11)[None]
    gm = export(Function(lambda m, ids: F.linear(F.embedding(ids, m.table).tanh(), m.table), table=(11, 4)), ids)
    assert outcome(shard_tp(gm, world_size=2)) == (2, [])

    def run(rank):
        apply_sharding(own := copy_graph(gm), rank=rank)
        assert weight_shapes(own) == [(6 - rank, 4)] and collectives_of(own) == ["all_reduce", "all_gather"]
        return own(ids)

    torch.testing.assert_close(in_lockstep(2, run), [gm(ids)] * 2)


def test_misuse_is_an_error_with_the_remedy():
    gm = exported(mlp, **MLP)
    with pytest.raises(OptionError, match="no sharding plan"):
        apply_sharding(gm, rank=0)
    shard_tp(gm, world_size=2)
    with pytest.raises(OptionError, match="already has a plan for 2 ranks"):
        shard_bmm(gm, world_size=3)
    apply_sharding(alone := copy_graph(gm), rank=1)
    with pytest.raises(RuntimeError, match="cannot run alone"):
        alone(X)
    with pytest.raises(RuntimeError, match="another rank never reached"):
        in_lockstep(2, lambda rank: rank and alone(X))
    match_activation(gm)
    with pytest.raises(OptionError, match="has changed since"):
        apply_sharding(gm, rank=0)


def test_heads_that_are_folded_into_the_tokens_axis():
    def forward(m, x):
        rows = F.linear(x, m.up).reshape(-1, 4)
        return F.linear(ops.rms_norm(rows, m.gain, 1e-6).tanh().reshape(1, -1, 12), m.down)

    gm = exported(forward, up=(12, 12), gain=(4,), down=(12, 12))
    assert outcome(shard_tp(gm, world_size=2)) == (1, [])
    assert weight_shapes(ranks_of(gm)[0]) == [(8, 12), (12, 6)]  # the middle head is cut in two, so both compute it


def test_a_folded_axis_is_sliced_where_its_producer_stays_whole():
    x = randn(5, 12)

    def forward(m, x):
        rows = x.reshape(-1, 4).cumsum(1).reshape(-1, 3, 4)
        return torch.bmm(rows.transpose(0, 1), m.batch)

    gm = exported(forward, x, batch=(3, 4, 2))
    assert outcome(shard_bmm(gm, world_size=2)) == (1, [])
    ranks_of(gm, x=x)
