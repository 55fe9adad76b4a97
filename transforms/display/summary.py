"""The table of matches and misses."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from autodeploy.transforms.display.history import altered, as_reports, by_name
from autodeploy.transforms.display.table import Row, Table
from autodeploy.transforms.repeats import fold_paths, group_alike
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.snapshot import Snapshot

_MAX_NAMED = 3


def summary(reports: Report | Iterable[Report]) -> Table:
    """A row for each kind of match and of miss. Repeated layers share their rows."""
    rows, idle = [], []
    for report in as_reports(reports):
        rows += (own := list(_rows(report)))
        idle += [] if own else [report.name or "the pass"]
    notes = [f"No match or miss: {', '.join(idle)}."] if idle else []
    return Table(("Pass", "Result", "Where", "What"), rows, notes)


def _rows(report: Report) -> Iterator[Row]:
    def change(site: Site) -> str:
        return f"{_brief(site.before, report.before)} → {_brief(site.after, report.after)}"

    def row(sites: list[Site], result: str, what: str, code: list[str]) -> Row:
        where = fold_paths(site.module for site in sites) or "(top level)"
        return Row((report.name, f"{len(sites)} {result}", where, what), result == "missed", code)

    for sites in group_alike(report.matches, lambda site: (site.module, change(site))):
        code = _code("-", sites[0].before, report.before) + _code("+", sites[0].after, report.after)
        yield row(sites, "matched", change(sites[0]), code)
    for sites in group_alike(report.misses, lambda site: (site.module, site.reason)):
        yield row(sites, "missed", sites[0].reason, _code(" ", sites[0].before, report.before))
    if not report.matches:  # a pass need not report what it edits
        old = tuple(report.before[name].code() for name in altered(report.before, report.after))
        new = tuple(report.after[name].code() for name in altered(report.after, report.before))
        if old or new:
            yield Row((report.name, "edited", "", change(Site("", "", "", old, new))))


def _brief(lines: Sequence[str], ops: Snapshot) -> str:
    """The ops that do the work among `lines`: by name if they are few."""
    functions = {name: line.partition(" = ")[2].partition("(")[0] for name, line in by_name(lines).items()}
    working = [function for name, function in functions.items() if name in ops and ops[name].computes]
    counts = Counter(working or functions.values())
    if len(counts) > _MAX_NAMED:
        return f"{counts.total()} ops"
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items()) or "nothing"


def _code(sign: str, lines: Sequence[str], ops: Snapshot) -> list[str]:
    return [f"{sign} {ops[name].code() if name in ops else line}" for name, line in by_name(lines).items()]
