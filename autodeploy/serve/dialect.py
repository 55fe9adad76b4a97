"""Learns how a model writes reasoning and tool calls, by giving its chat template made-up conversations."""

import functools
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex

from autodeploy.errors import OptionError
from autodeploy.frontend.tokenizer import render_chat
from autodeploy.serve.protocol import TOOL_NAME

_NAMES, _IDS = ("qzfirst", "qzsecond"), ("qzcallid1", "qzcallid2")
_ARGUMENTS = {"qzkey": "qzvalue"}
_DESCRIPTION, _CONTENT = "qzdescription", "qzcontent"
_PARAMETERS = {"type": "object", "properties": {"qzkey": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_QUESTION = {"role": "user", "content": "Hello"}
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


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, template = tokenizer, tokenizer.chat_template
        self._source = "".join(template.values()) if isinstance(template, dict) else template
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self.response_template: dict[str, Any] | None = getattr(tokenizer, "response_template", None)
        self.marks = {  # llguidance never matches these tokens by their text
            added.content: token
            for token, added in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        }
        self._special = {added.content for added in tokenizer.added_tokens_decoder.values() if added.special}
        self.thought = self._find_thought()
        """What opens and closes reasoning."""
        self.knows_tools = self.takes_argument_text = False
        """Whether the template writes tools and calls; and whether it takes arguments as text rather than as a dict."""
        self.syntax: CallSyntax | None = COMMON_SYNTAX
        """None: the template writes arguments in another form than JSON."""
        self._find_calls()

    def reads(self, name: str) -> bool:
        """Whether the template can use an option or role of this name."""
        return name.isidentifier() and name not in self._reserved and bool(regex.search(rf"\b{name}\b", self._source))

    def is_hidden(self, *texts: str) -> bool:
        """Whether skipping special tokens would take anything out of `texts`."""
        return any(token in text for text in texts for token in self._special)

    def _find_thought(self) -> tuple[str, str] | None:
        field = (self.response_template or {}).get("fields", {}).get("thinking", {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field["open"].strip(), field["close"].strip()
        match = regex.search(r"</(\w+:)?think(ing)?>|\[/THINK\]", self._source)
        return match and (match[0].replace("/", ""), match[0])

    def _find_calls(self) -> None:
        found = []
        for as_text in (False, True):
            with suppress(OptionError):
                if _DESCRIPTION in (one := self._render_calls(1, as_text)) and _ARGUMENTS["qzkey"] in one:
                    found.append((as_text, self._read_syntax(one, as_text)))
        if found:
            self.knows_tools = True
            self.takes_argument_text, self.syntax = next((pair for pair in found if pair[1]), found[0])

    def _render(self, reply: dict[str, Any]) -> str:
        conversation = [_QUESTION, {"role": "assistant", **reply}]
        return render_chat(self.tokenizer, conversation, tools=_TOOLS, add_generation_prompt=False)

    def _render_calls(self, count: int, as_text: bool) -> str:
        arguments = json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, call_id in zip(_NAMES[:count], _IDS, strict=False)
        ]
        return self._render({"content": None if as_text else "", "tool_calls": calls})

    def _read_syntax(self, one: str, as_text: bool) -> CallSyntax | None:
        before, _, after = self._render({"content": _CONTENT}).partition(_CONTENT)
        prompt = render_chat(self.tokenizer, [_QUESTION], tools=_TOOLS)
        if (start := next((text for text in (before.rstrip(), prompt) if one.startswith(text)), None)) is None:
            return None

        def pieces(text: str, count: int) -> list[str] | None:
            """What stands around the names and the arguments."""
            text = regex.sub(r',\s*"id":\s*"qzcallid\d"', "", text[len(start) :]).removesuffix(after)
            text = text.partition(self.tokenizer.eos_token)[0] if self.tokenizer.eos_token else text
            call = f"(.*?){loosely(json.dumps(_ARGUMENTS))}(.*?)"
            match = regex.fullmatch("(.*?)" + "".join(name + call for name in _NAMES[:count]), text.strip(), regex.S)
            return list(match.groups()) if match and not any("qz" in group for group in match.groups()) else None

        if not (single := pieces(one, 1)) or not single[0].strip():
            return None
        double = None
        with suppress(OptionError):
            double = pieces(self._render_calls(2, as_text), 2)
        return CallSyntax(single[0], single[1], double[2] if double else None, single[2])
