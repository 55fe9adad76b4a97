"""The sharding plan, and what it leaves on each rank."""

from collections import Counter
from typing import NamedTuple

from autodeploy.explain.memory import MemoryPlan, in_units
from autodeploy.transforms.display.table import Row, Table
from autodeploy.transforms.repeats import fold_numbers, fold_paths, group_alike
from autodeploy.transforms.sharding.plan import Plan


class RankPlan(NamedTuple):
    memory: MemoryPlan
    collectives: list[str]
    """In one step."""


def plan_table(plan: Plan, ranks: list[RankPlan]) -> Table:
    """Repeated layers share a row."""
    rows = []
    decisions = sorted(plan.decisions, key=lambda decision: not decision.split)
    for group in group_alike(decisions, lambda x: (x.module, f"{x.what} {x.how}")):
        first, where = group[0], fold_paths(decision.module for decision in group) or "(top level)"
        rows.append(Row((first.what, str(len(group)), where, first.how if first.split else f"all, since {first.how}")))
    counts = ", ".join(f"{count} {name}" for name, count in Counter(ranks[0].collectives).items()) if ranks else ""
    notes = [f"Collectives in a step: {counts}, and one broadcast of the tokens."] if counts else []
    return Table(("What", "Count", "Where", "Each rank holds"), rows, notes)


def rank_table(ranks: list[RankPlan]) -> Table:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, (memory, _) in enumerate(ranks):
        cells = (in_units(memory.weight_bytes), in_units(memory.token_bytes), f"{memory.num_pages:,}")
        alike.setdefault(cells, []).append(rank)
    rows = [Row((fold_numbers(numbers), *cells)) for cells, numbers in alike.items()]
    note = "Each rank is taken to have a device like this one. All use the smallest pool, whose memory is shown below."
    return Table(("Ranks", "Weights", "Cache per token", "Pages that fit"), rows, [note])
