"""Expert parallelism. Every rank has every token, so each runs its own experts and one all-reduce adds them up."""

import numpy as np
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.errors import OptionError
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import arguments, calls, is_static, shape
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Miss, require
from autodeploy.transforms.sharding.plan import Cut, Part, Plan, divide, in_words, plan_of
from autodeploy.transforms.sharding.rules import gate_and_up, reads
from autodeploy.validation import integer

_WEIGHTS = ("up", "down", "up_bias", "down_bias")


@graph_pass
def shard_ep(gm: GraphModule, *, world_size: int, ep_size: int | None = None) -> Report:
    """Plan to deal each mixture's experts to `ep_size` sets of ranks: by default, one rank in each.

    The ranks of a set split the features of its experts.
    """
    plan = plan_of(gm, world_size)
    ep_size = world_size if ep_size is None else integer("ep_size", ep_size, 1)
    if world_size % ep_size:
        raise OptionError(f"ep_size={ep_size} must divide world_size={world_size}.")
    report = split_experts(plan, [node for node in calls(gm, ops.moe) if node.name not in plan.cuts], ep_size)
    reason = "its experts were not recognised as one `moe`, so only their features can be split"
    report.misses += [plan.decide(node, "experts", reason, split=False) for node in calls(gm, ops.expert_linear)]
    return report


def split_experts(plan: Plan, mixtures: list[Node], ep_size: int) -> Report:
    report = Report()
    for node in mixtures:
        try:
            plan.cuts[node.name], how = _cut(node, ep_size, plan.world_size // ep_size, plan.unit)
            report.matches.append(plan.decide(node, "experts", how))
        except Miss as miss:
            report.misses.append(plan.decide(node, "experts", f"`moe` {miss}", split=False))
    return report


def _cut(node: Node, ep_size: int, tp_size: int, unit: int) -> tuple[Cut, str]:
    args = arguments(node)
    reads(node, **dict.fromkeys(("x", "experts", "weights", *_WEIGHTS)))
    weights = {name: args[name] for name in _WEIGHTS if args[name] is not None}
    require(all(map(is_static, weights.values())), "has weights that depend on its input")
    require(len(set(weights.values())) == len(weights), "reads one tensor in two ways")
    count, _, width = shape(args["down"])
    require(count >= ep_size, f"has fewer experts ({count}) than there are ranks")
    require(width >= tp_size, f"has fewer features ({width}) than there are ranks")

    cut, words = Cut({x.name: [] for x in weights.values()}, collective="all_reduce"), []
    cut.adds_bias = tuple(rank % tp_size == 0 for rank in range(ep_size * tp_size))
    if ep_size > 1:
        experts = [own for own in np.array_split(np.arange(count), ep_size) for _ in range(tp_size)]
        for parts in cut.parts.values():
            parts.append(Part.of(0, experts, True))
        words.append(in_words([*map(len, experts)], count, "experts"))
    if tp_size > 1:
        features = divide(width, tp_size, unit) * ep_size
        rows = Part.of(1, [*map(gate_and_up(width, args["activation"]), features)], True)
        for name, part in (("up", rows), ("up_bias", rows), ("down", Part.of(2, features, True))):
            if name in weights:
                cut.parts[weights[name].name].append(part)
        words.append(in_words([*map(len, features)], width, "features"))
    return cut, ", ".join(words)
