"""Rough times for a compiled model's steps, from its sizes. Only their ratios are used."""

import math
from typing import NamedTuple

import torch

from autodeploy import custom_ops as ops
from autodeploy.compile.model import CompiledModel
from autodeploy.runtime.speculation.policy import StepCost
from autodeploy.weights.recipes import Recipe


class _Speeds(NamedTuple):
    bytes_per_s: float
    flops: float
    layer_s: float
    """What a layer takes besides its products."""
    verifying_layer_s: float
    """What it takes more, in a step with runs of several tokens."""
    pause_s: float
    """How long the device stands idle when a step cannot be prepared during the one before it."""


# Fitted to an H100 and to one core of an EPYC. On a slower GPU the pause matters less, so it errs towards no drafts.
_SPEEDS = {"cuda": _Speeds(3e12, 5e14, 12e-6, 2e-5, 8e-4), "cpu": _Speeds(5.5e10, 1e11, 4.5e-4, 2e-5, 0.0)}


def step_cost(model: CompiledModel, device: torch.device) -> StepCost:
    speeds, experts, share = _SPEEDS[device.type], set[Recipe](), 0.0
    for node in model.nodes:
        if node.target in (ops.moe, ops.expert_linear):
            own = {model.recipes[str(x.target)] for x in node.all_input_nodes if x.op == "get_attr"}
            if stacks := [recipe for recipe in own if len(recipe.shape) == 3]:
                share = min(node.all_input_nodes[1].meta["spec"].shape[-1] / stacks[0].shape[0], 1.0)
                experts.update(own)
    dense = set(model.recipes.values()) - experts
    dense_s, experts_s = (sum(recipe.nbytes for recipe in part) / speeds.bytes_per_s for part in (dense, experts))
    multiplied = sum(math.prod(x.shape) for x in dense) + share * sum(math.prod(x.shape) for x in experts)
    fixed_s = dense_s + len(model.cache_layout.layers) * speeds.layer_s
    return StepCost(fixed_s, 2 * multiplied / speeds.flops, experts_s, share)


def verifying_seconds(model: CompiledModel, device: torch.device) -> float:
    speeds = _SPEEDS[device.type]
    return speeds.pause_s + len(model.cache_layout.layers) * speeds.verifying_layer_s
