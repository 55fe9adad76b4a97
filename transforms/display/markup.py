"""HTML in which text stays text. Colours are translucent tints over the page's own, so any theme can show them."""

import re
from collections.abc import Iterable
from html import escape
from typing import Any

GREEN, RED, GREY = "#2da44e", "#f0483e", "#888888"
MONOSPACE = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_STYLE = f"""
.autodeploy {{font: 13px/1.45 system-ui,sans-serif; overflow-x: auto}}
.autodeploy table {{border-collapse: collapse; table-layout: auto; margin: 0; font-size: inherit; color: inherit}}
.autodeploy table tbody tr {{background: none !important}}
.autodeploy table tr :is(td, th) {{text-align: left !important; vertical-align: top !important}}
.autodeploy table tr :is(td, th) {{padding: 3px 14px 3px 6px; max-width: none; border-bottom: 1px solid {GREY}33}}
.autodeploy table tbody tr.bad {{background: {RED}26 !important}}
.autodeploy summary {{cursor: pointer; display: list-item}}
.autodeploy p {{margin: 6px 0; opacity: .75; max-width: 70em}}
.autodeploy .code {{font: 12px/1.5 {MONOSPACE}; margin: 4px 0}}
.autodeploy .code div {{white-space: pre-wrap; overflow-wrap: anywhere; padding: 0 6px 0 6ch; text-indent: -5ch}}
.autodeploy .removed {{background: {RED}2e}}
.autodeploy .added {{background: {GREEN}33}}
.autodeploy .skipped {{background: {GREY}22; opacity: .75}}
"""
_PAGE_STYLE = """
:root {color-scheme: light dark}
body {font: 14px system-ui,sans-serif; margin: 2em auto; padding: 0 1em; max-width: 1400px}
h1 {font-size: 20px; overflow-wrap: anywhere} h2 {font-size: 16px; margin: 1.8em 0 .5em}
body > details > summary {cursor: pointer; font-size: 16px; font-weight: bold; margin: 1.8em 0 .5em}
"""
_LINE_CLASSES = {"-": "removed", "+": "added", "@": "skipped"}


class Markup(str):
    """Text that is already HTML. `tag` escapes any other."""


def printable(text: str) -> str:
    """Without the characters that XML forbids and terminals obey."""
    return _CONTROL.sub("\ufffd", text)


def tag(name: str, *children: str, **attributes: Any) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and is dropped from the end. None leaves it out."""
    given = {key.rstrip("_").replace("_", "-"): x for key, x in attributes.items() if x is not None}
    values = {key: escape(str(round(x, 2) if isinstance(x, float) else x)) for key, x in given.items()}
    settings = "".join(f' {key}="{value}"' for key, value in values.items())
    content = "".join(x if isinstance(x, Markup) else escape(printable(x)) for x in children)
    return Markup(f"<{name}{settings}>{content}</{name}>")


def code_block(lines: Iterable[str]) -> Markup:
    """Lines of a diff, coloured by their first character."""
    return tag("div", *(tag("div", line, class_=_LINE_CLASSES.get(line[:1])) for line in lines), class_="code")


def fragment(*children: str) -> Markup:
    """What a notebook's cell shows. The other classes keep Jupyter from typesetting text between dollar signs."""
    return tag("div", tag("style", Markup(_STYLE)), *children, class_="autodeploy tex2jax_ignore mathjax_ignore")


def page(title: str, *children: str) -> str:
    head = tag("head", Markup('<meta charset="utf-8">'), tag("title", title), tag("style", Markup(_PAGE_STYLE)))
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("h1", title), *children), lang="en")
