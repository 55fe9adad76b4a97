"""Splits batched products with a weight along their batch."""

import numpy as np
from torch.fx import GraphModule, Node

from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import aten, calls, is_static, op_name, shape, val
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import Miss, require
from autodeploy.transforms.sharding.demand import Demand
from autodeploy.transforms.sharding.plan import Plan, in_words, plan_of


@graph_pass
def shard_bmm(gm: GraphModule, *, world_size: int) -> Report:
    """Plan for each rank to multiply by some matrices of a batched weight. A chain of such products gathers once."""
    plan, report = plan_of(gm, world_size), Report()
    for node in reversed(calls(gm, aten.bmm, aten.matmul)):
        weights = [x for x in node.all_input_nodes if is_static(x) and val(x).ndim > 2]
        if weights and not is_static(node) and node.name not in plan.cuts:
            try:
                report.matches.insert(0, _split(plan, node, weights[0]))
            except Miss as miss:
                report.misses.insert(0, plan.decide(node, "batched product", f"`{op_name(node)}` {miss}", split=False))
    return report


def _split(plan: Plan, node: Node, weight: Node) -> Site:
    batch = shape(weight)[:-2]
    size, axis = max(batch), val(node).ndim - val(weight).ndim + batch.index(max(batch))
    require(size >= plan.world_size, f"has fewer matrices ({size}) than there are ranks")
    demand, shares = Demand(plan), np.array_split(np.arange(size), plan.world_size)
    demand.compute(node, axis, shares)
    demand.cuts[node].collective = "all_gather"
    demand.settle()
    demand.accept()
    plan.decisions = [old for old in plan.decisions if old.split or old.node not in plan.cuts]
    return plan.decide(node, "batched product", in_words([*map(len, shares)], size, "matrices"))
