"""Learns how a model writes tool calls, by giving its chat template made-up ones."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from autodeploy.errors import OptionError
from autodeploy.frontend.tokenizer import render_chat
from autodeploy.serve.syntax import COMMON_SYNTAX, CallSyntax, loosely, tagged_calls

# Everything made up starts with "qz", so that it can be found again.
_NAMES, _IDS = ("qzfirst", "qzsecond"), ("qzcallid1", "qzcallid2")
_DESCRIPTION, _CONTENT = "qzdescription", "qzcontent"
_PLAIN = {"qzkey1": "qzvalue1", "qzkey2": "qzvalue2"}
_VARIED = {"qzkey1": '  a "b"\n<c>', "qzkey2": "7", "qzcount": 7, "qzflag": True, "qzlist": [{"a": None}, "b"]}
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
_PROPERTIES = {key: {"type": _TYPES[type(value)], "description": "A value."} for key, value in _VARIED.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_QUESTION = {"role": "user", "content": "Hello"}


class Calls(NamedTuple):
    native: bool = False
    """The template writes tools and calls."""
    argument_text: bool = False
    """It takes arguments as text rather than as a dict."""
    syntax: CallSyntax | None = COMMON_SYNTAX
    """None: it writes arguments in another form than JSON."""
    tagged: dict[str, Any] | None = None
    """If that form is tags, a response template's field that reads them."""


def probe_calls(tokenizer: Any) -> Calls:
    for argument_text in (False, True):
        probe = _Probe(tokenizer, argument_text)
        with suppress(OptionError):
            text = probe.conversation(_PLAIN)
            if _DESCRIPTION in text and _PLAIN["qzkey1"] in text and repr(_PLAIN) not in text:
                syntax = probe.json_syntax()
                return Calls(True, argument_text, syntax, None if syntax else probe.tags())
    return Calls()


class _Probe:
    def __init__(self, tokenizer: Any, argument_text: bool) -> None:
        self._tokenizer, self._as_text = tokenizer, argument_text

    def _render(self, reply: dict[str, Any]) -> str:
        conversation = [_QUESTION, {"role": "assistant", **reply}]
        return render_chat(self._tokenizer, conversation, tools=_TOOLS, add_generation_prompt=False)

    def conversation(self, *arguments: dict[str, Any]) -> str:
        """With a call for each of `arguments`."""
        values = [json.dumps(one) if self._as_text else one for one in arguments]
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}
            for call_id, name, value in zip(_IDS, _NAMES, values, strict=False)
        ]
        return self._render({"content": None if self._as_text else "", "tool_calls": calls})

    def _reply(self, *arguments: dict[str, Any]) -> str:
        """What the model would generate for these calls. Empty if the template refuses them."""
        try:
            text, (before, _, after) = (
                self.conversation(*arguments),
                self._render({"content": _CONTENT}).partition(_CONTENT),
            )
            starts = (before, before.rstrip(), render_chat(self._tokenizer, [_QUESTION], tools=_TOOLS))
        except OptionError:
            return ""
        text = next((text.removeprefix(start) for start in starts if text.startswith(start)), "").removesuffix(after)
        text = text.partition(self._tokenizer.eos_token)[0] if self._tokenizer.eos_token else text
        return regex.sub(r',\s*"id":\s*"qzcallid\d"', "", text).lstrip("\n").rstrip()

    def json_syntax(self) -> CallSyntax | None:
        arguments = loosely(json.dumps(_PLAIN))
        if not (one := _around(self._reply(_PLAIN), _NAMES[0], arguments)) or not one[0].strip():
            return None
        two = _around(self._reply(_PLAIN, _PLAIN), _NAMES[0], arguments, _NAMES[1], arguments)
        return CallSyntax(one[0], one[1], two[2] if two else None, one[2])

    def tags(self) -> dict[str, Any] | None:
        """Only if it reads back two calls, with values of every kind."""
        pieces = _around(self._reply(_PLAIN), _NAMES[0], *(word for pair in _PLAIN.items() for word in pair))
        if not pieces or not (field := tagged_calls(pieces[0], pieces[2], pieces[3], pieces[5])):
            return None
        template = {"start_anchor": "\0", "fields": {"tool_calls": field, "content": {}}}
        message = self._tokenizer.parse_response(self._reply(_VARIED, {}), template, prefix="", tools=_TOOLS)
        calls = [{"function": {"name": name, "arguments": a}} for name, a in zip(_NAMES, (_VARIED, {}), strict=True)]
        return field if message == {"tool_calls": calls} else None


def _around(text: str, *patterns: str) -> list[str] | None:
    """What stands before, between and after `patterns`, unless that holds something else that was made up."""
    match = regex.fullmatch("(.*?)".join(["", *patterns, ""]), text, regex.S)
    return list(match.groups()) if match and not any("qz" in group for group in match.groups()) else None
