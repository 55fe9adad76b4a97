"""Tensor parallelism: attention by heads, MLPs by features, and the embedding and the head by vocabulary."""

import itertools

import numpy as np
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    RESHAPE,
    SLICE,
    ancestors,
    arguments,
    calls,
    is_op,
    is_pointwise,
    module_of,
    op_name,
    shape,
    source,
    val,
)
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import Miss, require
from autodeploy.transforms.sharding.demand import Demand
from autodeploy.transforms.sharding.experts import split_experts
from autodeploy.transforms.sharding.plan import Cut, Part, Plan, Shares, divide, in_words, plan_of
from autodeploy.transforms.sharding.regions import Region, find_regions, token_embeddings
from autodeploy.transforms.sharding.rules import Read, is_product, reads, runs


@graph_pass
def shard_tp(gm: GraphModule, *, world_size: int, vocabulary: bool = True) -> Report:
    """Plan to split each region from column products to row products, and each mixture that has no plan yet.

    With `vocabulary`, the embedding and the head are split too. A miss is a product that stays replicated.
    """
    plan = plan_of(gm, world_size)
    reasons: dict[Node, str] = {}
    report = split_experts(plan, [node for node in calls(gm, ops.moe) if node.name not in plan.cuts], 1)
    if vocabulary:
        ends = (node for node in (*token_embeddings(gm), *_heads(gm)) if node.name not in plan.cuts)
        report.matches += [_split_vocabulary(plan, node) for node in ends if _vocabulary(node) >= world_size]
    for region in find_regions(gm):
        try:
            report.matches += _split_region(plan, region)
        except Miss as miss:
            reasons = dict.fromkeys((*region.columns, *region.rows), str(miss)) | reasons
    for node in gm.graph.nodes:
        if is_product(node) and node.name not in plan.cuts:
            report.misses.append(plan.decide(node, "product", reasons.get(node) or _why_whole(node), split=False))
    return report


def _vocabulary(node: Node) -> int:
    return shape(arguments(node)["weight"])[0]


def _heads(gm: GraphModule) -> list[Node]:
    """The products whose results become the graph's, feature by feature."""
    output = gm.graph.output_node()
    tail = ancestors([output], lambda node: node is output or is_pointwise(node) or is_op(node, RESHAPE, SLICE))
    products = {x for node in tail for x in node.all_input_nodes if is_product(x) and x.target is LINEAR}
    return list(products) if len(products) == 1 and token_embeddings(gm) else []


def _split_vocabulary(plan: Plan, node: Node) -> Site:
    size = _vocabulary(node)
    shares = divide(size, plan.world_size)
    if is_product(node):
        demand = Demand(plan)
        demand.compute(node, val(node).ndim - 1, shares)
        demand.cuts[node].collective = "all_gather"
        demand.settle()
        demand.accept()
    else:
        plan.cuts[node.name] = Cut({source(node).name: [Part.of(0, shares, True)]}, collective="all_reduce")
    return plan.decide(node, "head" if is_product(node) else "embedding", in_words([*map(len, shares)], size, "tokens"))


def _split_region(plan: Plan, region: Region) -> list[Site]:
    count, demand, mixer = plan.world_size, Demand(plan), region.mixer
    for row in region.rows:
        width = shape(source(row))[-1]
        require(row.name not in plan.cuts or not region.is_worth_a_collective, "its last product is already split")
        if mixer is not None and width % shape(mixer)[2] == 0:
            shares: Shares = [runs(heads, width // shape(mixer)[2]) for heads in _deal_heads(mixer, count)]
        else:
            require(width >= count, f"it has fewer features ({width}) than there are ranks")
            shares = divide(width, count, plan.unit)
        args = arguments(row)
        inner = {name: Read(val(args[name]).ndim - 1) for name in (next(iter(args)), "weight")}
        cut = demand.read(row, reads(row, **inner, experts=None, bias=None), shares)
        cut.collective, cut.adds_bias = "all_reduce", tuple(rank == 0 for rank in range(count))
    demand.settle()
    if demand.obstacles:
        raise Miss(demand.obstacles[0])
    if not region.is_worth_a_collective:
        return []
    demand.accept()

    kinds = (op_name(node) for node in region.nodes if is_op(node, ops.attention, ops.recurrence, ops.causal_conv))
    what, how = max(kinds, default="MLP"), in_words([*map(len, shares)], width, "features")
    if mixer in demand.cuts and demand.cuts[mixer].axis == 2:
        (heads, kv_heads), own = _head_counts(mixer), demand.cuts[mixer].sizes
        own_kv = [-(-size * kv_heads // heads) for size in own]
        how = f"{in_words(own, heads, 'heads')}, {in_words(own_kv, kv_heads, 'KV heads')}"
    if norms := sum(bool(cut.copies) for cut in demand.cuts.values()):
        how += f", {norms} norm{'s' * (norms > 1)} across ranks"
    return [plan.decide(region.rows[-1], what, how, module=_common_module([*region.columns, *region.rows]))]


def _head_counts(mixer: Node) -> tuple[int, int]:
    return shape(mixer)[2], shape(arguments(mixer)["k"])[2]


def _deal_heads(mixer: Node, count: int) -> Shares:
    """Whole KV heads with their query heads. If there are too few, several ranks hold each and share its queries."""
    heads, kv_heads = _head_counts(mixer)
    require(heads >= count, f"it has fewer heads ({heads}) than there are ranks")
    groups = np.arange(heads).reshape(kv_heads, -1)
    if kv_heads >= count:
        return [own.ravel() for own in np.array_split(groups, count)]
    holders = np.array_split(np.arange(count), kv_heads)
    return [own for group, ranks in zip(groups, holders, strict=True) for own in np.array_split(group, len(ranks))]


def _common_module(nodes: list[Node]) -> str:
    levels = zip(*(module_of(node).split(".") for node in nodes), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _why_whole(product: Node) -> str:
    reader = product
    while reader.users and (reader is product or is_op(reader, RESHAPE, SLICE)):
        reader = min(reader.users)
    return f"its result goes to {'the output' if reader.op == 'output' else f'`{op_name(reader)}`'}, in no split region"
