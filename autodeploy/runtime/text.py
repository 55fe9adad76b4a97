"""Turns a sequence's tokens into text as they arrive, and finds its stop strings."""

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


class Text:
    """A sequence's text so far, without any ending that may yet become a stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool) -> None:
        self._detokenizer, self._stops, self._keep_stop = detokenizer, stops, keep_stop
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
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]):
            end, start, stop = min(found)
            self.visible += text[: end if self._keep_stop else start]
            return stop
        cut = len(text) if last else min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self.visible, self._pending = self.visible + text[:cut], text[cut:]
        return None


def partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
