"""The graph's code before and after, with repeated layers folded."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autodeploy.transforms.display.folding import find_twins, is_within, require_module, sections
from autodeploy.transforms.display.history import altered, as_reports, before_and_after
from autodeploy.transforms.display.markup import Markup, code_block, fragment, printable
from autodeploy.transforms.report import Report
from autodeploy.transforms.snapshot import Op, Snapshot


@dataclass(repr=False)
class Diff:
    lines: list[str]
    """Each starts with `-`, `+`, a space, or `@` for a heading or a gap."""

    def __repr__(self) -> str:
        return printable("\n".join(self.lines))

    def _repr_html_(self) -> Markup:
        return fragment(code_block(self.lines))


def diff(reports: Report | Iterable[Report], *, module: str = "", context: int = 2) -> Diff:
    """What one pass, or several in a row, changed in `module`, with `context` unchanged lines around each change."""
    views = before, after = before_and_after(as_reports(reports))
    require_module(views, module)
    signed = [(sign, op) for sign, op in _merge(before.ops, after.ops) if is_within(op.module, module)]
    signed = [(sign, op) for sign, op in signed if op.flows or (sign != " " and op.function != "get_attr")]
    signs = iter(sign for sign, _ in signed)
    lines = []
    for section in sections((op for _, op in signed), find_twins(views, module)):
        own = list(itertools.islice(signs, len(section.ops)))
        if set(own) == {" "}:
            continue
        if section.folded:
            lines.append(f"@ {section.title}: folded, {own.count('-')} lines removed and {own.count('+')} added")
        else:
            lines += [f"@ {section.title or module or '(top level)'}", *_hunks(own, section.ops, context)]
    return Diff(lines or ["@ no change"])


def _merge(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, Op]]:
    """All ops of both, in an order that suits each."""
    removed, added = set(altered(before, after)), set(altered(after, before))
    replaced: dict[str, list[Op]] = {}  # by the unchanged op that they follow
    anchor = ""
    for name, op in before.items():
        if name in removed:
            replaced.setdefault(anchor, []).append(op)
        elif op.flows:
            anchor = name
    yield from (("-", op) for op in replaced.pop("", []))
    for name, op in after.items():
        yield "+" if name in added else " ", op
        yield from (("-", op) for op in replaced.pop(name, []))


def _hunks(signs: list[str], ops: list[Op], context: int) -> Iterator[str]:
    def is_near(index: int) -> bool:
        return any(sign != " " for sign in signs[max(index - context, 0) : index + context + 1])

    for near, group in itertools.groupby(range(len(ops)), is_near):
        indices = list(group)
        if near or len(indices) == 1:
            yield from (f"{signs[index]} {ops[index].code()}" for index in indices)
        else:
            yield f"  ... {len(indices)} unchanged"
