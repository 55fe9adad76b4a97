"""Turns a sequence's tokens into text as they arrive, and finds its stop strings."""

import bisect
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 6
_MAX_HELD_TOKENS = 16
_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """The pieces join to the same text however the tokens are grouped, and none ends inside a character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._prompt, self._skip = tokenizer, list(prompt), skip_special_tokens
        self._context = self._prompt[-_CONTEXT_TOKENS:]  # whether a word gets its leading space depends on it
        self._held: list[int] = []
        self._joins_bytes = isinstance(tokenizer.decoder, ByteLevel)  # with other decoders, grouping can matter
        self._stream: DecodeStream | None = None

    def feed(self, tokens: list[int], last: bool) -> str:
        if last and not self._held and _BROKEN not in (text := self._continuation(tokens)):
            return text
        if len(tokens) == 1 and not last:
            return self._step(tokens[0])
        if self._joins_bytes and len(tokens) > 1 and not self._held and (whole := self._step_all(tokens)):
            return whole
        pieces = [self._step(token) for token in tokens]
        return "".join(pieces) + (self._release(len(self._held)) if last else "")

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip)

    def _whole_context(self) -> str:
        """Drop leading tokens until the context has no broken character, and return its text."""
        count = len(self._context)
        while _BROKEN in (text := self._decode(self._context)):
            del self._context[0]
        if text or (len(self._context) == count and not self._decode(self._prompt)):
            return text
        self._context = self._tokenizer.encode("a", add_special_tokens=False).ids  # stands for the text out of reach
        return self._decode(self._context)

    def _continuation(self, tokens: list[int]) -> str:
        before = self._whole_context()
        text = self._decode(self._context + tokens)
        return text[len(before) :] if text.startswith(before) else self._decode(tokens)

    def _step_all(self, tokens: list[int]) -> str | None:
        """The usual case, in one call. None if the tokens have to go one by one."""
        self._stream = self._stream or DecodeStream([], self._skip)
        if not (piece := self._stream.step(self._tokenizer, tokens)):
            self._stream = None
            return None
        self._context = (self._context + tokens)[-_CONTEXT_TOKENS:]
        return piece

    def _step(self, token: int) -> str:
        self._held.append(token)
        new = [token]
        if self._stream is None:
            self._whole_context()
            self._stream, new = DecodeStream(self._context, self._skip), self._held
        try:
            piece = self._stream.step(self._tokenizer, new)
        except Exception:  # with byte fallback, a bad byte changes how those before it decode
            return self._release(len(self._held))
        if piece is not None:
            self._context, self._held = (self._context + self._held)[-_CONTEXT_TOKENS:], []
            return piece
        return self._release(self._clean_cut()) if len(self._held) > _MAX_HELD_TOKENS else ""

    def _clean_cut(self) -> int:
        """How many held tokens can go, leaving the bytes that a later token may complete."""
        held, latest = self._held, len(self._held) - _MAX_CHARACTER_BYTES
        broken = self._decode(held).count(_BROKEN)
        cuts = range(latest, latest - _MAX_CHARACTER_BYTES, -1)
        return next((n for n in cuts if (self._decode(held[:n]) + self._decode(held[n:])).count(_BROKEN) <= broken), 0)

    def _release(self, count: int) -> str:
        if not count:
            return ""
        tokens, self._held, self._stream = self._held[:count], self._held[count:], None
        text = self._continuation(tokens)
        if self._decode(tokens):  # skipped special tokens are no context
            self._context = (self._context + tokens)[-_CONTEXT_TOKENS:]
        return text


class Stops:
    """Stop strings, indexed so that a character costs about the same however many there are, and however long."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted, self.beginnings = sorted(stops), frozenset(stop[0] for stop in stops)
        by_ending: dict[str, list[str]] = {}
        for stop in stops:
            by_ending.setdefault(stop[-1], []).append(stop)
        self._by_ending = {last: tuple(group) for last, group in by_ending.items()}

    def first_after(self, text: str, seen: int) -> tuple[int, str] | None:
        """The end of the first stop that is complete only after `seen` characters, and the longest that ends there."""
        for end, char in enumerate(text[seen:], seen + 1):
            if (group := self._by_ending.get(char)) and text.endswith(group, 0, end):
                return end, max((stop for stop in group if text.endswith(stop, 0, end)), key=len)
        return None

    def partial_start(self, text: str) -> int:
        """Where the longest ending of `text` that may yet become a stop starts."""
        for start in range(len(text)):
            index = bisect.bisect_right(self._sorted, ending := text[start:])  # those that it begins come next
            if index < len(self._sorted) and self._sorted[index].startswith(ending):
                return start
        return len(text)


class Text:
    """A sequence's text so far, without any ending that may yet become a stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool) -> None:
        self._detokenizer, self._stops, self._keep_stop = detokenizer, Stops(stops) if stops else None, keep_stop
        self._pending = ""
        self.visible = ""
        self.num_tokens = 0

    def feed(self, tokens: list[int], last: bool, may_stop: bool = True) -> str | None:
        """Returns the stop string that these tokens complete, if any."""
        self.num_tokens += len(tokens)
        if not self._stops:
            self.visible += self._detokenizer.feed(tokens, last)
            return None
        seen, text = len(self._pending), self._pending + self._detokenizer.feed(tokens, last)
        if self._stops.beginnings.isdisjoint(text):  # as for most tokens
            self.visible += text
            return None
        if may_stop and (found := self._stops.first_after(text, seen)):
            end, stop = found
            self.visible += text[: end if self._keep_stop else end - len(stop)]
            return stop
        cut = len(text) if last else self._stops.partial_start(text)
        self.visible, self._pending = self.visible + text[:cut], text[cut:]
        return None
