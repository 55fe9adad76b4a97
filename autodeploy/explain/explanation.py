"""The result of `explain`, for a terminal, a notebook or a page."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.text import Text

from autodeploy.explain.kernels import Choice, kernel_table
from autodeploy.explain.memory import MemoryPlan, cache_table, memory_table
from autodeploy.explain.sharding import RankPlan, plan_table, rank_table
from autodeploy.options import Options
from autodeploy.transforms import diff, draw, summary
from autodeploy.transforms.display.markup import RED, Markup, page, printable, tag
from autodeploy.transforms.display.table import Table
from autodeploy.transforms.report import Report, Reports
from autodeploy.transforms.sharding.plan import Plan


@dataclass(repr=False)
class Explanation:
    """Filled in as far as the model got."""

    model: str
    options: Options
    dtype: torch.dtype | None = None
    reports: Reports = field(default_factory=Reports)
    kernels: list[Choice] = field(default_factory=list)
    memory: MemoryPlan | None = None
    """With several ranks, that of the one with the smallest pool."""
    sharding: Plan | None = None
    ranks: list[RankPlan] = field(default_factory=list)
    refusal: str | None = None
    """The error that `LLM` would raise."""

    def html(self) -> str:
        """One page that needs no other file."""
        return page(self.model, *self._elements())

    def _repr_html_(self) -> str:
        return tag("div", tag("h3", self.model), *self._elements())

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        yield Text(printable(f"{self.model}: {self._setting()}"), style="bold")
        for title, table in self._tables():
            yield from (Text(f"\n{title}", style="bold underline"), table)

    def __repr__(self) -> str:
        tables = (f"{title}\n{table!r}" for title, table in self._tables())
        return "\n\n".join(filter(None, [f"{self.model}: {self._setting()}", *tables, self.refusal]))

    def _setting(self) -> str:
        options, dtype = self.options, [str(self.dtype).removeprefix("torch.")] if self.dtype else []
        return ", ".join([options.where, *dtype, f"{options.attn_backend} kernels", options.compile_backend])

    def _tables(self) -> Iterator[tuple[str, Table]]:
        if self.reports:
            yield "Passes", summary(self.reports)
        if self.kernels:
            yield "Kernels", kernel_table(self.kernels)
        if self.sharding:
            yield from (("Sharding", plan_table(self.sharding, self.ranks)), ("Ranks", rank_table(self.ranks)))
        if self.memory:
            yield from (("Memory", memory_table(self.memory)), ("Cache groups", cache_table(self.memory)))

    def _elements(self) -> Iterator[Markup]:
        yield tag("p", self._setting())
        if self.refusal:
            yield tag("p", tag("b", "Refused. "), self.refusal, style=f"background:{RED}26;padding:8px")
        for title, table in self._tables():
            yield from (tag("h2", title), table._repr_html_())
        if recognising := list(itertools.takewhile(lambda report: report.name != "prove_tokenwise", self.reports)):
            yield from (tag("h2", "What was recognised"), draw(recognising)._repr_html_())
        if self.kernels:
            final = Report(before=self.reports[-1].after, after=self.reports[-1].after)
            runners = {choice.node: choice.runner for choice in self.kernels}
            yield from (tag("h2", "What runs"), draw(final, labels=runners)._repr_html_())
        if self.reports:
            yield tag("details", tag("summary", "The code, before and after"), diff(self.reports)._repr_html_())
