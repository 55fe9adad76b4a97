import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.transforms import fuse_routing
from support.graphs import Function, apply, export, only_call, op_names, outcome, randn


def plain(logits):
    return logits.softmax(-1).topk(2)


def renormalised(logits):
    weights, experts = plain(logits)
    return weights / weights.sum(-1, keepdim=True), experts


def softmax_last(logits):
    best, experts = logits.topk(2)
    return best.softmax(-1), experts


def run(router):
    def forward(m, x, logits):
        weights, experts = router(logits)
        return ops.moe(x, experts, weights, m.up, m.down, "relu")

    inputs = randn(5, 8), randn(5, 4, seed=1)
    gm = export(Function(forward, up=(4, 6, 8), down=(4, 8, 6)), *inputs)
    return gm, apply(fuse_routing, gm, inputs)


@pytest.mark.parametrize(("router", "renormalise"), [(plain, False), (renormalised, True), (softmax_last, True)])
def test_softmax_routers(router, renormalise):
    gm, report = run(router)
    assert (outcome(report), only_call(gm, ops.route)["renormalise"]) == ((1, []), renormalise)
    assert op_names(gm) == ["route", "getitem", "getitem", "moe"]


@pytest.mark.parametrize(
    "router",
    [
        lambda logits: torch.sigmoid(logits).topk(2),
        lambda logits: logits.softmax(0).topk(2),
        lambda logits: logits.softmax(-1).topk(2, largest=False),
    ],
)
def test_other_routers_stay(router):
    assert outcome(run(router)[1]) == (0, ["its router is not softmax and top-k alone, so the model's own stays"])
