"""The code blocks, links and anchors of the project's Markdown."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def blocks(page, *languages):
    """The language, the number of lines above it, and the code of each."""
    fences = [token for token in _tokens(page) if token.type == "fence" and token.info in languages]
    return [(fence.info, fence.map[0] + 1, fence.content) for fence in fences]


def links(page):
    inner = [child for token in _tokens(page) for child in token.children or ()]
    return [link for child in inner if (link := child.attrs.get("href") or child.attrs.get("src"))]


def anchors(page):
    """As GitHub spells them."""
    tokens = _tokens(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
