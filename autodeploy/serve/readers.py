"""Splits a reply into content, reasoning and tool calls as it arrives. How the text is cut makes no difference."""

from collections.abc import Collection
from typing import Literal

import regex

from autodeploy.runtime.text import Stops
from autodeploy.serve.syntax import CallSyntax

Kind = Literal["content", "reasoning_content", "name", "arguments"]
Piece = tuple[Kind, str]
"""A name starts a call, and arguments add to the latest one."""

GAP = "\n\n"
_JSON_STRUCTURE = regex.compile(r'\\.?|["{}]', regex.S)


class Reader:
    """Takes everything for content. In a subclass, a reply with any markup loses the white space around its texts."""

    in_call = False
    """The latest call's arguments are not complete."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._spaces: dict[Kind, str] = {}
        self._begun: set[Kind] = set()
        self._has_markup = False

    def read(self, text: str, finish_reason: str | None, eos: str = "") -> list[Piece]:
        """`eos` is the token that ended the reply, which is not in its text."""
        return [("content", text)] if text else []

    def _write(self, kind: Kind, text: str) -> None:
        text = self._spaces.get(kind, "") + text
        visible = text.rstrip()
        self._spaces[kind] = text[len(visible) :]
        if visible:
            self._pieces.append((kind, visible.lstrip() if self._has_markup and kind not in self._begun else visible))
            self._begun.add(kind)

    def _take(self, last: bool) -> list[Piece]:
        if last and not self._has_markup and (spaces := self._spaces.get("content")):
            self._pieces.append(("content", spaces))
        pieces, self._pieces = self._pieces, []
        return pieces


class SyntaxReader(Reader):
    """Reasoning can only come first. What looks like a call to a tool that was not offered stays content."""

    def __init__(
        self,
        thought: tuple[str, str] | None,
        thinking: bool,
        syntax: CallSyntax,
        tool_names: Collection[str],
        verbatim: bool,
    ) -> None:
        """`verbatim`: the content keeps its white space, but for the `GAP` after reasoning."""
        super().__init__()
        self._open, self._close = thought or ("", "")
        self._closing = Stops([self._close] if self._close else [])
        self._syntax, self._tool_names = syntax, tool_names
        self._state = "thought" if thinking else "start" if thought else "content"
        self._has_markup, self._buffer = thinking, ""
        self._depth, self._in_string, self._verbatim = 0, False, verbatim

    def _write(self, kind: Kind, text: str) -> None:
        if not (self._verbatim and kind == "content"):
            super()._write(kind, text)
        elif text:
            self._pieces.append((kind, text))

    def read(self, text: str, finish_reason: str | None, eos: str = "") -> list[Piece]:
        self._buffer, last = self._buffer + text, finish_reason is not None
        while state := getattr(self, f"_read_{self._state}")(last):
            self._state = state
        return self._take(last)

    # Each of these uses up what it can of the buffer, and returns the next state, or None to wait for more.

    def _cut(self, end: int) -> str:
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        return text

    def _read_start(self, last: bool) -> str | None:
        if (text := self._buffer.lstrip()).startswith(self._open):
            self._buffer, self._has_markup = text.removeprefix(self._open), True
            return "thought"
        return None if self._open.startswith(text) and not last else "content"

    def _read_thought(self, last: bool) -> str | None:
        if (end := self._buffer.find(self._close)) < 0:
            end = len(self._buffer) if last else self._closing.partial_start(self._buffer)
            self._write("reasoning_content", self._cut(end))
            return None
        self._write("reasoning_content", self._cut(end))
        self._cut(len(self._close))
        return "gap"

    def _read_gap(self, last: bool) -> str | None:
        if len(self._buffer) < len(GAP) and not last:
            return None
        self._buffer = self._buffer.removeprefix(GAP)
        return "content"

    def _read_content(self, last: bool) -> str | None:
        match = self._syntax.opening.search(self._buffer, partial=not last) if self._tool_names else None
        if match is None or match.partial:
            self._write("content", self._cut(match.start() if match else len(self._buffer)))
            return None
        if match[1] not in self._tool_names:
            self._write("content", self._cut(match.end()))
            return "content"
        self._write("content", self._buffer[: match.start()])
        return self._begin_call(match)

    def _begin_call(self, match: regex.Match[str]) -> str:
        self._cut(match.end() - 1)
        self._pieces.append(("name", match[1]))
        self._has_markup = self.in_call = True
        return "arguments"

    def _read_arguments(self, last: bool) -> str | None:
        end = len(self._buffer)
        for match in _JSON_STRUCTURE.finditer(self._buffer):
            if (mark := match[0]) == "\\" and not last:
                end = match.start()
            elif mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                if not self._depth:
                    end, self.in_call = match.end(), False
                    break
        if end:
            self._pieces.append(("arguments", self._cut(end)))
        return None if self.in_call else "ending"

    def _read_ending(self, last: bool) -> str | None:
        match = self._syntax.following and self._syntax.following.match(self._buffer, partial=not last)
        if match and match.partial:
            return None
        if match and match[1] in self._tool_names:
            return self._begin_call(match)
        if match := self._syntax.closing.match(self._buffer, partial=True):
            if match.partial and not last:
                return None
            self._cut(match.end())
        return "content"
