"""Fuses a router into one op, where a probe shows that it is plain softmax routing."""

import operator

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import RESHAPE, ancestors, aten, inputs_of, is_op, shape, val
from autodeploy.transforms.pattern import capture, is_float_cast, op
from autodeploy.transforms.probe import evaluate, random_like, same
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, Miss, require, rewrite

# With no constants among these ops, there is no threshold that a probe could fail to cross.
_ROUTING = (aten.softmax, aten._softmax, aten.topk, aten.sum, aten.div, aten.gather, operator.getitem, RESHAPE)


def _per_expert(experts: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
    return weights.new_zeros(len(weights), count, dtype=torch.float64).scatter_add(1, experts, weights.double())


def _replace(match: Match) -> Node:
    experts, weights, emit = match["experts"], match["weights"], match.emit
    region = ancestors([experts, weights], lambda node: is_op(node, *_ROUTING) or is_float_cast(node))
    inputs = inputs_of(region)
    (tokens, k), count = shape(experts), shape(match["up"])[0]
    reason = "its router is not softmax and top-k alone, so the model's own stays"
    require({experts, weights} <= set(region) and len(inputs) == 1, reason)
    logits = inputs[0]
    require(val(logits).is_floating_point() and shape(logits) in ((tokens, count), (1, tokens, count)), reason)
    match.claim(region)

    sample = 3 * random_like(logits, torch.Generator().manual_seed(0))
    own = _per_expert(evaluate(experts, {logits: sample}), evaluate(weights, {logits: sample}), count)
    for renormalise in (True, False):
        chosen, probabilities = ops.route(sample.view(-1, count), k, renormalise)
        if same(_per_expert(chosen, probabilities, count), own, 1e-6):
            routed = emit(ops.route, emit.reshape(logits, (tokens, count)), k, renormalise)
            return emit.amend(
                match.root, experts=emit(operator.getitem, routed, 0), weights=emit(operator.getitem, routed, 1)
            )
    raise Miss(reason)


@graph_pass
def fuse_routing(gm: GraphModule) -> Report:
    """Replace softmax, top-k and renormalising, in either order, by `route`."""
    return rewrite(gm, op(ops.moe, capture("x"), capture("experts"), capture("weights"), capture("up"), ...), _replace)
