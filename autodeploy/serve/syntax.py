"""The two families of ways in which models write tool calls: arguments as JSON, or each in tags of its own."""

import functools
from dataclasses import dataclass
from typing import Any

import regex

from autodeploy.serve.protocol import TOOL_NAME

_SPACE = r"[ \t\r\n]{0,32}"


def loosely(text: str) -> str:
    """A regex for `text` with its white space, and that around JSON's punctuation, changed."""
    words = regex.findall(r'"[^"\s]*"?|[{}\[\]:,]|[^\s{}\[\]:,"]+', text)
    return _SPACE.join(regex.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", word) for word in words)


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `first NAME middle ARGUMENTS`, more of `between NAME middle ARGUMENTS`, and `last`."""

    first: str
    middle: str
    between: str | None
    """None: a reply holds one call at most."""
    last: str

    @functools.cached_property
    def opening(self) -> regex.Pattern[str]:
        return self._up_to_arguments(loosely(self.first))

    @functools.cached_property
    def following(self) -> regex.Pattern[str] | None:
        return None if self.between is None else self._up_to_arguments(_SPACE + loosely(self.between))

    @functools.cached_property
    def closing(self) -> regex.Pattern[str]:
        return regex.compile(self.last and _SPACE + loosely(self.last))

    def _up_to_arguments(self, lead: str) -> regex.Pattern[str]:
        return regex.compile(_SPACE.join([lead, f"({TOOL_NAME})", *filter(None, [loosely(self.middle)]), r"\{"]))

    def write(self, calls: list[tuple[str, str]]) -> str:
        return self.first + (self.between or "").join(name + self.middle + text for name, text in calls) + self.last


COMMON_SYNTAX = CallSyntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


def tagged_calls(first: str, middle: str, between: str, last: str) -> dict[str, Any] | None:
    """A response template's field for `first NAME ... KEY middle VALUE between KEY middle VALUE last`."""
    tags, close = regex.fullmatch(r"(\s*)(<[^<>]+>)(.+)", between, regex.S), regex.search(r"<[^<>]+>$", last)
    if not (tags and close and first.strip()):
        return None
    before, after = (regex.escape(space) for space in (middle[len(middle.rstrip()) :], tags[1]))
    value = f"(?:{before})?(?P<value>.*?)(?:{after})?"  # the rest of a value's white space is its own
    return {
        "open_pattern": f"{loosely(first)}{_SPACE}(?P<name>{TOOL_NAME})",
        "close": close[0],
        "repeats": True,
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": f"{loosely(tags[3])}(?P<key>[^<>]+?){loosely(middle)}{value}{loosely(tags[2])}"
        },
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
