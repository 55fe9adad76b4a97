"""A table that shows in a notebook and in a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from typing import Any, NamedTuple

from autodeploy.transforms.display.markup import Markup, code_block, fragment, printable, tag


class Row(NamedTuple):
    cells: Sequence[str]
    bad: bool = False
    code: Sequence[str] = ()
    """Lines of a diff, which the last cell opens to show."""


@dataclass(repr=False)
class Table:
    header: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    def _repr_html_(self) -> Markup:
        head = tag("thead", tag("tr", *(tag("th", title) for title in self.header)))
        table = [tag("table", head, tag("tbody", *map(_row, self.rows)))] if self.rows else []
        return fragment(*table, *(tag("p", note) for note in self.notes))

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich import table, text

        grid = table.Table(*(table.Column(title, overflow="fold") for title in self.header), box=None, pad_edge=False)
        for row in self.rows:
            grid.add_row(*(text.Text(printable(cell)) for cell in row.cells), style="red" if row.bad else None)
        yield from [grid] if self.rows else []
        yield from (text.Text(printable(note), style="dim") for note in self.notes)

    def __repr__(self) -> str:
        from rich.console import Console

        Console(file=(out := StringIO()), width=160, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _row(row: Row) -> Markup:
    *cells, last = row.cells
    last = tag("details", tag("summary", last), code_block(row.code)) if row.code else last
    return tag("tr", *(tag("td", cell) for cell in (*cells, last)), class_="bad" if row.bad else None)
