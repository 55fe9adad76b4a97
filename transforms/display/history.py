"""What a run of passes did to each op, read off their reports."""

from collections.abc import Iterable
from typing import NamedTuple

from autodeploy.transforms.report import Report
from autodeploy.transforms.snapshot import Op, Snapshot


class Mark(NamedTuple):
    """Ops with the same label share a colour. One with a reason is a miss."""

    label: str
    reason: str = ""


class View(NamedTuple):
    title: str
    ops: Snapshot
    marks: dict[str, Mark]


def as_reports(subject: Report | Iterable[Report]) -> list[Report]:
    reports = list(subject) if isinstance(subject, Iterable) else [subject]
    for report in reports:
        if not isinstance(report, Report):
            raise TypeError(f"Expected what a pass or run_passes returned, not {type(report).__name__}.")
    return reports


def by_name(lines: Iterable[str]) -> dict[str, str]:
    """A site's lines of code, by the node that each defines."""
    return {line.partition(" = ")[0]: line for line in lines}


def altered(ops: Snapshot, others: Snapshot) -> list[str]:
    """The ops that `others` lacks or has in another form. One that only reads a replaced value is the same."""
    return [name for name, op in ops.items() if name not in others or not _same(op, others[name], ops, others)]


def _same(a: Op, b: Op, with_a: Snapshot, with_b: Snapshot) -> bool:
    def equal(x: object, y: object) -> bool:
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            return len(x) == len(y) and all(map(equal, x, y))
        return x == y or (x in a.inputs and y in b.inputs and (x not in with_b or y not in with_a))

    return a is b or equal((a.function, a.args, list(a.kwargs.items())), (b.function, b.args, list(b.kwargs.items())))


def before_and_after(reports: list[Report]) -> tuple[View, View]:
    """The graph before the first pass and after the last. Ops are marked by the pass that took them or made them."""
    if not reports or not all(report.before for report in reports):
        raise ValueError("There is no graph to show. Give the report of a `graph_pass`, or those of `run_passes`.")
    taken: dict[str, Mark] = {}
    made: dict[str, Mark] = {}
    for report in reports:
        taken = dict.fromkeys(altered(report.before, report.after), Mark(report.name)) | taken
        made |= dict.fromkeys(altered(report.after, report.before), Mark(report.name))
    missed = {
        name: Mark(report.name, site.reason)
        for report in reports
        for site in report.misses
        for name in (*by_name(site.before), site.node)
    }
    return View("Before", reports[0].before, missed | taken), View("After", reports[-1].after, made | missed)
