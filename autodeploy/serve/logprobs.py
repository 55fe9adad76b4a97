"""Logprobs in the two forms of OpenAI's API."""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from autodeploy.runtime.outputs import TokenLogprobs
from autodeploy.runtime.text import Detokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_OTHERS)}
"""The alphabet of byte-level vocabularies."""


class Spellings:
    """How each token is written within a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._context = tokenizer, tokenizer.encode("a", add_special_tokens=False).ids
        self.special_ids = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
        self.of = functools.cache(self._spell)

    def loses_its_space(self, token: int, prompt: Sequence[int], skip_special_tokens: bool) -> bool:
        """As a word does that opens a text, with some tokenizers."""
        written = Detokenizer(self._tokenizer, prompt[-64:], skip_special_tokens).feed([token], last=True)
        return self.of(token)[1].startswith(b" ") and not written.startswith(" ")

    def _spell(self, token: int) -> tuple[str, bytes]:
        """Its name, which for part of a character is OpenAI's `bytes:\\xNN`, and its bytes."""
        text = Detokenizer(self._tokenizer, self._context, False).feed([token], last=True)
        data, piece = text.encode(), self._tokenizer.id_to_token(token)
        if piece is None:
            return f"token_id:{token}", b""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            data = data if text == piece else bytes.fromhex(match[1])
        elif "\ufffd" in text and _BYTE_OF.keys() >= set(piece):
            data = bytes(_BYTE_OF[char] for char in piece)
        return text if data == text.encode() else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def chat_logprobs(spellings: Spellings, entries: Sequence[TokenLogprobs], count: int) -> dict[str, Any]:
    def described(token: int, entry: TokenLogprobs) -> dict[str, Any]:
        name, data = spellings.of(token)
        return {"token": name, "logprob": max(entry[token].logprob, _LOWEST), "bytes": list(data)}

    content = [
        described(next(iter(entry)), entry) | {"top_logprobs": [described(t, entry) for t in _ranked(entry)[:count]]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The completions API's lists, for one choice. Offsets count characters in its `text`."""

    def __init__(self, spellings: Spellings, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._spellings, self._hidden = spellings, spellings.special_ids if skip_special_tokens else set()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._prompt: Sequence[int] | None = prompt  # until the output has a token that shows
        self.offset = 0

    def extend(
        self, tokens: Sequence[int], entries: Sequence[TokenLogprobs | None], echo: str | None = None
    ) -> dict[str, list[Any]]:
        """`echo` is the text of a prompt's `tokens`. It lacks a BOS or a first space that the tokenizer added."""
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entry in zip(tokens, entries, strict=True):
            name, data = self._spellings.of(token)
            lists["tokens"].append(name)
            lists["token_logprobs"].append(entry and max(entry[token].logprob, _LOWEST))
            lists["top_logprobs"].append(entry and self._top(entry))
            lists["text_offset"].append(self.offset)
            if echo is None:
                self.offset += 0 if token in self._hidden else self._length(token, data)
            elif token not in self._spellings.special_ids or echo.startswith(name, self.offset):
                text = self._decoder.decode(data)
                self.offset += len(text) - (text.startswith(" ") and not echo.startswith(" ", self.offset))
        return lists

    def _length(self, token: int, data: bytes) -> int:
        prompt, self._prompt = self._prompt, None
        loses = prompt is not None and self._spellings.loses_its_space(token, prompt, bool(self._hidden))
        return len(self._decoder.decode(data)) - loses

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """Of two tokens that are spelled alike, the likelier one stays."""
        top: dict[str, float] = {}
        for token in _ranked(entry):
            top.setdefault(self._spellings.of(token)[0], max(entry[token].logprob, _LOWEST))
        return top


def _ranked(entry: TokenLogprobs) -> list[int]:
    return sorted(entry, key=lambda token: -entry[token].logprob)
