"""Recognises mixtures of experts."""

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.activation import replace_activations
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import arguments, aten, shape, val
from autodeploy.transforms.pattern import Pattern, capture, casts, op
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite


def _expert_chain() -> Pattern:
    experts = capture("experts")
    hidden = capture("hidden")
    down = capture("down", op(ops.expert_linear, hidden, experts, ...))
    return casts(op(aten.sum, op(aten.mul, casts(down), capture("weights")), [1]))


def _fuse_chain(match: Match) -> Node | None:
    hidden, experts, emit = match["hidden"], match["experts"], match.emit
    require(hidden.target is ops.activate, "its activation is not a known one")
    product, activation = hidden.args
    require(product.target is ops.expert_linear and product.args[1] is experts, "its products use different experts")
    match.claim([hidden, product])
    up, down = arguments(product), arguments(match["down"])
    require(shape(match["weights"]) == (*shape(experts), 1), "its weights are not one per chosen expert")
    require(shape(up["x"]) == shape(match.root), "its output is not the shape of its input")
    weights = emit.reshape(match["weights"], shape(experts))
    out = emit(ops.moe, up["x"], experts, weights, up["weight"], down["weight"], activation, up["bias"], down["bias"])
    return emit.cast(out, val(match.root).dtype)


@graph_pass
def match_moe(gm: GraphModule) -> Report:
    """Replace each mixture of experts by `moe`. The router stays as the model wrote it."""
    replace_activations(gm)
    return rewrite(gm, _expert_chain(), _fuse_chain)
