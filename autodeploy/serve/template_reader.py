"""Reads a reply with transformers' response parsing, for a tokenizer that has a `response_template`."""

import itertools
import json
from typing import Any

import regex

from autodeploy.serve.readers import Kind, Piece, Reader

_CALLS = "tool_calls"
_KINDS: dict[str, Kind] = dict.fromkeys(["thinking", "reasoning", "reasoning_content"], "reasoning_content")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class TemplateReader(Reader):
    """A parser that meets a malformed call loses the whole reply. So one only finds regions, and others read calls.

    A call that is malformed, cut off, or for a tool that was not offered becomes content.
    """

    def __init__(self, tokenizer: Any, template: dict[str, Any], prompt: str, tools: list[dict[str, Any]]) -> None:
        super().__init__()
        self._tokenizer, self._tools, self._has_markup = tokenizer, tools, True
        fields, self._texts = template["fields"], [prompt]
        self._has_close = bool(fields.get(_CALLS, {}).keys() & {"close", "close_pattern"})
        self._call_template = template | {"fields": {_CALLS: fields.get(_CALLS)}}
        regions = {name: _call_region(field) if name == _CALLS else _region(field) for name, field in fields.items()}
        self._parser = tokenizer.get_response_parser(template | {"fields": regions}, prefix=prompt)

    def read(self, text: str, finish_reason: str | None, eos: str = "") -> list[Piece]:
        self._texts.append(text + eos)
        self._handle(self._parser.feed(text), may_be_open=False)
        if finish_reason is not None:  # a closing delimiter may include the EOS token
            events = self._parser.feed(eos) + self._parser.finalize()[1]
            self._handle(events, self._has_close or not eos, eos)
        return self._take(finish_reason is not None)

    def _handle(self, events: list[dict[str, Any]], may_be_open: bool, eos: str = "") -> None:
        """`finalize` also closes a call whose delimiter never came. Such a call reaches to the end of the text."""
        for field, group in itertools.groupby(events, lambda event: event["field"]):
            if field != _CALLS:
                text = "".join(event.get("text", "") for event in group)
                self._write(_KINDS.get(field, "content"), text.removesuffix(eos))
                continue
            for region in ("".join(event["value"]) for event in group if "value" in event):
                text, cut_off = region.removesuffix(eos), may_be_open and "".join(self._texts).endswith(region)
                if not cut_off and (pieces := self._calls(text)):
                    self._pieces += pieces
                else:
                    self._write("content", text)

    def _calls(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        try:
            found = self._tokenizer.parse_response(text, self._call_template, prefix="", tools=self._tools)[_CALLS]
            for call in _flattened(found):
                function = call.get("function", call)
                if all(function["name"] != tool["function"]["name"] for tool in self._tools):
                    return []
                if not isinstance(arguments := function.get("arguments", {}), str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                pieces += [
                    ("name", function["name"]),
                    ("arguments", arguments.encode(errors="backslashreplace").decode()),
                ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        return pieces


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list) else [value]


def _region(field: dict[str, Any]) -> dict[str, Any]:
    delimiters = {key: field[key] for key in _DELIMITERS if key in field}
    return delimiters | {"content_args": {"strip": False}, "transform": ["{content}"]}


def _call_region(field: dict[str, Any]) -> dict[str, Any]:
    """Its value is the opening delimiter, which may hold the tool's name, and the body."""
    region = _region(field)
    if literals := region.pop("open", None):
        ordered = sorted([literals] if isinstance(literals, str) else literals, key=len, reverse=True)
        region["open_pattern"] = "|".join(map(regex.escape, ordered))
    if "open_pattern" in region:
        region |= {"open_pattern": f"(?P<opening_>{region['open_pattern']})", "transform": ["{opening_}", "{content}"]}
    return region
