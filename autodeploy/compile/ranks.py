"""From a graph with a sharding plan to a compiled model for each rank."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule

from autodeploy.compile.model import CompiledModel
from autodeploy.compile.packing import keep_packed
from autodeploy.compile.staging import stage
from autodeploy.frontend.export import Exported
from autodeploy.transforms import apply_sharding, copy_graph, in_lockstep
from autodeploy.transforms.sharding.plan import plan_of
from autodeploy.weights.slicing import for_rank

Run = Callable[[GraphModule, list[Any], int], None]
"""`(gm, passes, rank)`."""


def compile_ranks(
    exported: Exported, passes: Sequence[Any], world_size: int, run: Run, *, separately: bool
) -> list[CompiledModel]:
    """Apply the plan, and then `passes`.

    Ranks whose parts have the same sizes share one run of the passes, unless that is to be done `separately`.
    """
    plan = plan_of(exported.gm, world_size)

    def compile_rank(rank: int) -> CompiledModel:
        gm = copy_graph(exported.gm)
        run(gm, [functools.partial(apply_sharding, rank=rank), *passes], rank)
        return stage(dataclasses.replace(exported, gm=gm))

    if separately:
        models = in_lockstep(world_size, compile_rank)
    else:
        outlines = [plan.outline(rank) for rank in range(world_size)]
        shared: dict[Hashable, CompiledModel] = {x: compile_rank(outlines.index(x)) for x in dict.fromkeys(outlines)}
        models = [shared[outline] for outline in outlines]
    in_step = ((model.collectives, model.cache_layout.windows) for model in models)
    assert len(set(map(repr, in_step))) == 1, "the ranks would not make the same collectives in the same order"
    return [
        keep_packed(dataclasses.replace(model, recipes={name: for_rank(x, rank) for name, x in model.recipes.items()}))
        for rank, model in enumerate(models)
    ]
