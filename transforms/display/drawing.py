"""Draws graphs as SVG."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from torch.fx import GraphModule

from autodeploy.transforms.display.boxes import Box, find_boxes
from autodeploy.transforms.display.folding import Section, find_twins, require_module
from autodeploy.transforms.display.history import Mark, View, as_reports, before_and_after
from autodeploy.transforms.display.layout import Slot, lay_out
from autodeploy.transforms.display.markup import GREY, MONOSPACE, RED, Markup, fragment, tag
from autodeploy.transforms.repeats import group_alike
from autodeploy.transforms.report import Report
from autodeploy.transforms.snapshot import snapshot

_COLOURS = ("#3b8eea", "#f0a020", "#2eb872", "#b072f0", "#f06fb0", "#c0c820", "#1fc0cf", "#b98058", "#6870f5")
_FONT, _SMALL_FONT, _CHAR_WIDTH = 12, 10, 0.61  # a monospace character's width, as a share of its height
_BOX_HEIGHT, _ROW_GAP, _BAND_TITLE, _MARGIN, _LINE = 32, 20, 22, 14, 20
_MIN_WIDTH, _MAX_WIDTH = 420, 1600
_ALONE_STYLE = "svg:root{color-scheme:light dark;color:CanvasText;background:Canvas}"


@dataclass(repr=False)
class Drawing:
    svg: Markup

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as an SVG file."""
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_html_(self) -> Markup:
        # Not `_repr_svg_`: Jupyter shows that as an image, which cannot take the theme's colours.
        return fragment(self.svg)

    def __repr__(self) -> str:
        return "<Drawing: show it in a notebook, or save('graph.svg')>"


class _Part(NamedTuple):
    elements: list[Markup]
    width: float
    height: float

    def at(self, x: float, y: float) -> Markup:
        return tag("g", *self.elements, transform=f"translate({x:.0f},{y:.0f})")


def draw(
    subject: GraphModule | Report | Iterable[Report], *, module: str = "", labels: Mapping[str, str] | None = None
) -> Drawing:
    """Draw a graph, or the graphs before and after one or more passes, with what each pass matched in its colour.

    One layer of each kind is drawn, and its repeats are folded. `module` narrows the drawing to one submodule.
    `labels` colours nodes, by name: those with the same label get the same colour.
    """
    if isinstance(subject, GraphModule):
        views: Sequence[View] = [View("", snapshot(subject.graph), {})]
    else:
        views = before_and_after(as_reports(subject))
        views = views if views[0].ops != views[1].ops else [views[1]._replace(title="")]
    own = {name: Mark(label) for name, label in (labels or {}).items()}
    views = [view._replace(marks=view.marks | own) for view in views]
    require_module(views, module)
    twins = find_twins(views, module)
    contents = [find_boxes(view, twins, module) for view in views]
    marks = list(dict.fromkeys(box.mark for boxes, _ in contents for box in boxes if box.mark))
    colours = dict(zip(dict.fromkeys(x.label for x in marks if not x.reason), itertools.cycle(_COLOURS)))
    panels = [_panel(view.title, *content, colours) for view, content in zip(views, contents, strict=True)]
    return _compose(_arrange(panels), colours, [mark for mark in marks if mark.reason])


def _arrange(panels: list[_Part]) -> _Part:
    """Side by side, unless the text would then be too small to read."""
    first, last = panels[0], panels[-1]
    if first is last:
        return first
    if (width := first.width + _MARGIN + last.width) <= _MAX_WIDTH:
        return _Part([first.at(0, 0), last.at(width - last.width, 0)], width, max(first.height, last.height))
    top = first.height + 2 * _MARGIN
    return _Part([first.at(0, 0), last.at(0, top)], max(first.width, last.width), top + last.height)


def _compose(graphs: _Part, colours: dict[str, str], misses: list[Mark]) -> Drawing:
    legend = _legend(colours, misses, max(graphs.width, _MIN_WIDTH))
    width, height = (round(size + 2 * _MARGIN) for size in (legend.width, legend.height + graphs.height))
    svg = tag(
        "svg",
        tag("style", Markup(_ALONE_STYLE)),
        legend.at(_MARGIN, _MARGIN),
        graphs.at(_MARGIN, _MARGIN + legend.height),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        fill="currentColor",
        style=f"font:{_FONT}px {MONOSPACE};height:auto;max-width:100%;min-width:{0.7 * width:.0f}px",
    )
    return Drawing(svg)


def _text_width(text: str, font: int = _FONT) -> float:
    return len(text) * font * _CHAR_WIDTH


def _box_width(box: Box) -> float:
    return max(_text_width(box.label), _text_width(box.caption, _SMALL_FONT)) + 16


def _paint(mark: Mark | None, colours: dict[str, str]) -> dict[str, object]:
    if mark is None:
        return {"fill": GREY, "fill_opacity": 0.12, "stroke": GREY}
    if mark.reason:
        return {"fill": RED, "fill_opacity": 0.12, "stroke": RED, "stroke_width": 1.5, "stroke_dasharray": "5 3"}
    return {"fill": colours[mark.label], "fill_opacity": 0.32, "stroke": colours[mark.label]}


def _legend(colours: dict[str, str], misses: list[Mark], width: float) -> _Part:
    elements, x, y = [], 0.0, 0

    def add(mark: Mark, lines: list[str]) -> None:
        elements.append(tag("rect", x=x, y=y, width=20, height=13, rx=3, **_paint(mark, colours)))
        elements.extend(tag("text", line, x=x + 26, y=y + 11 + _LINE * n) for n, line in enumerate(lines))

    for label in colours:
        if x and x + _text_width(label) + 26 > width:
            x, y = 0.0, y + _LINE
        add(Mark(label), [label])
        x += _text_width(label) + 44
    x, y = 0.0, y + _LINE * bool(colours)
    for mark, *_ in group_alike(misses, lambda mark: (mark.label, mark.reason)):
        add(mark, lines := textwrap.wrap(f"{mark.label} missed: {mark.reason}", int((width - 26) / _text_width(" "))))
        y += _LINE * len(lines)
    return _Part(elements, width, y + 6 * bool(elements))


def _panel(title: str, boxes: list[Box], sections: list[Section], colours: dict[str, str]) -> _Part:
    rows = lay_out(boxes, _box_width)
    row_sections = [next(slot.box.section for slot in row if slot.box) for row in rows]
    inner = max(slot.x + slot.width / 2 for row in rows for slot in row)
    titles = ["" if section.folded else section.title for section in sections]
    width = max(inner, *map(_text_width, titles)) + 2 * _MARGIN
    heading = [tag("text", title, x=width / 2, y=16, text_anchor="middle", font_weight="bold", font_size=14)]

    tops: list[float] = []
    title_ends: dict[int, float] = {}  # by the row under the title
    bands, y = [], 30.0 if title else 0.0
    for index, group in itertools.groupby(row_sections):
        start, y = y, y + (_BAND_TITLE + 8 if titles[index] else 0)
        for _ in group:
            tops.append(y)
            y += _BOX_HEIGHT + _ROW_GAP
        if titles[index]:
            frame = {"fill": GREY, "fill_opacity": 0.07, "stroke": GREY, "stroke_opacity": 0.5}
            bands.append(tag("rect", y=start, width=width, height=y - start - 8, rx=8, **frame))
            title_ends[row_sections.index(index)] = _text_width(titles[index]) + 14 - (width - inner) / 2
            bands.append(tag("text", titles[index], x=10, y=start + 16, font_weight="bold"))
            y += 10

    slots = list(itertools.chain(*rows))
    lines = " ".join(line for slot in slots for line in _edges(slot, tops, title_ends))
    shapes = [tag("path", d=lines, fill="none", stroke=GREY, stroke_width=1.2)]
    shapes += [_box(slot.box, slot.x, tops[slot.row], colours) for slot in slots if slot.box]
    graph = _Part(shapes, inner, y).at((width - inner) / 2, 0)
    return _Part([*heading[: bool(title)], *bands, graph], width, y - 8)


def _reach(slot: Slot) -> float:
    """How far from its centre an edge may meet it."""
    return max(slot.width / 2 - 12, 0)


def _port(slot: Slot, others: list[Slot], other: Slot) -> float:
    """Where the edge to `other` meets `slot`: straight across from it if possible, and apart from other edges."""
    reach = _reach(slot)
    spacing = min(10, 2 * reach / len(others))
    index = sorted(others, key=lambda x: x.x).index(other)
    low, high = slot.x - reach + index * spacing, slot.x + reach - (len(others) - 1 - index) * spacing
    overlap = max(slot.x - reach, other.x - _reach(other)), min(slot.x + reach, other.x + _reach(other))
    return min(max(sum(overlap) / 2, low), high)


def _edges(slot: Slot, tops: list[float], title_ends: dict[int, float]) -> Iterator[str]:
    """Path commands for the edges that leave `slot`."""
    bottom = tops[slot.row] + _BOX_HEIGHT
    if slot.box is None:
        yield f"M{slot.x:.1f},{tops[slot.row]:.0f}V{bottom:.0f}"
    for lower in slot.below:
        start, end, top = _port(slot, slot.below, lower), _port(lower, lower.above, slot), tops[lower.row]
        turn, shift = _ROW_GAP - (5 if lower.box else 0), end - start
        yield f"M{start:.1f},{bottom:.0f}c0,{turn * 0.7:.0f} {shift:.1f},{turn * 0.3:.0f} {shift:.1f},{turn}"
        if lower.row in title_ends and end < title_ends[lower.row]:  # it passes behind a layer's title
            yield f"V{top - _BAND_TITLE - 4:.0f}m0,16"
        yield f"V{top:.0f}"
        if lower.box:
            yield "m-3,-4l3,4l3,-4"


def _box(box: Box, centre: float, top: float, colours: dict[str, str]) -> Markup:
    width, paint = _box_width(box), _paint(box.mark, colours)
    paint |= {"fill_opacity": 0.0} if box.is_terminal else {"stroke_width": 2.5} if box.folds else {}
    outline = {"x": centre - width / 2, "y": top, "width": width, "height": _BOX_HEIGHT}
    works = not box.is_terminal and any(op.computes for op in box.ops)
    return tag(
        "g",
        tag("title", box.tooltip),
        tag("rect", **outline, rx=_BOX_HEIGHT / 2 if box.is_terminal else 5, **paint),
        tag("text", box.label, x=centre, y=top + (14 if box.caption else 20), font_weight="bold" if works else None),
        tag("text", box.caption, x=centre, y=top + 26, font_size=_SMALL_FONT, opacity=0.75),
        text_anchor="middle",
    )
