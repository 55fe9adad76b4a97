"""Compiles grammars with llguidance, and rules out the tokens that would break them."""

import functools
import os
import re
import time
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from autodeploy.errors import OptionError, first_line
from autodeploy.runtime.guided import MAX_KEYS
from autodeploy.runtime.transfer import upload

_CACHED_GRAMMARS = 64
_REHEARSED_TOKENS = 4
_MAX_PARSER_ITEMS = 5 * MAX_KEYS  # an optional property takes four
_WAVES = (slice(1), slice(1, 16), slice(16, None))
_MAX_THREADS = 4  # idle threads spin
_DEAR_MASK_S = 1e-4  # a usual mask takes a tenth of this, which is less than handing it to a thread can


class GrammarCompiler:
    """Works on the caller's thread, mostly without the GIL. Making one takes up to a second or two."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer

        if not eos_ids:
            raise OptionError("Structured output needs an EOS token to end with, and this model has none.")
        size = max(vocab_size, tokenizer.get_vocab_size())
        try:
            vocabulary = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(eos_ids))
        except ValueError as error:
            raise OptionError(f"Structured output cannot use this tokenizer: {first_line(error):.200}") from None
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(functools.partial(Grammar, vocabulary))


class Grammar:
    def __init__(self, vocabulary: Any, lark: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        self.start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        self.mask_bytes = -(-vocabulary.vocab_size // 32) * 4
        trial = self.start.deep_copy()  # some faults show only with the first masks
        for _ in range(_REHEARSED_TOKENS):
            allowed = int(np.frombuffer(trial.compute_logit_bias(), np.uint8).argmax())
            if trial.is_stopped() or allowed in vocabulary.eos_tokens or not trial.consume_token(allowed):
                break
        if problem := trial.get_error() or "".join(self.start.get_grammar_warnings()):
            raise OptionError(f"The schema or grammar cannot be enforced: {_reason(problem)}")


class Cursor:
    """How far one sequence has come in its grammar."""

    def __init__(self, grammar: Grammar, position: int) -> None:
        self.grammar, self.matcher, self._position = grammar, grammar.start.deep_copy(), position

    def advance(self, tokens: np.ndarray) -> None:
        """`tokens` is the whole sequence, so a step that is planned twice counts once."""
        if self._position < len(tokens):
            self.matcher.consume_tokens(tokens[self._position :].tolist())
            self._position = len(tokens)

    @property
    def problem(self) -> str | None:
        return _reason(self.matcher.get_error()) if self.matcher.is_error() else None


class Masks:
    """One step's masks, a bit for each token. They are computed while the device runs the model's body."""

    def __init__(self, device: torch.device) -> None:
        from llguidance import LLExecutor

        self._executors = {count: LLExecutor(count) for count in {1, min(_MAX_THREADS, os.cpu_count() or 1)}}
        self._threads, self._device = 1, device
        self._bits = upload(1 << np.arange(8, dtype=np.uint8), device)
        self._lines = np.empty(0, np.int64)
        self._masks = torch.empty(0, 0, dtype=torch.uint8)

    def fill(self, cursors: dict[int, Cursor]) -> dict[int, str]:
        """`cursors` is by line of logits, in order. Returns the lines that cannot go on, with the reason.

        llguidance can take half a second to give up on a mask. So a few of each grammar's sequences go first. If one
        fails, those that have not had their turn fail with it.
        """
        self._lines = np.fromiter(cursors, np.int64, len(cursors))
        groups: dict[Grammar, list[tuple[int, int, Cursor]]] = {}
        for index, (line, cursor) in enumerate(cursors.items()):
            groups.setdefault(cursor.grammar, []).append((index, line, cursor))
        if not groups:
            return {}
        # Written straight into pinned memory: torch would copy this much with all cores, which then spin.
        shape = (len(cursors), next(iter(groups)).mask_bytes)
        self._masks = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        problems: dict[int, str] = {}
        executor, spent_s = self._executors[self._threads], 0.0
        for wave in _WAVES:
            if not (members := [member for group in groups.values() for member in group[wave]]):
                break
            matchers = [(cursor.matcher, index) for index, _, cursor in members]
            started = time.perf_counter()
            executor.unsafe_compute_mask_ptr(matchers, self._masks.data_ptr(), shape[1], shape[0])
            spent_s += time.perf_counter() - started
            for _, line, cursor in members:
                if problem := cursor.problem:
                    skipped = groups.pop(cursor.grammar, [])[wave.stop or len(cursors) :]
                    problems |= dict.fromkeys([line, *(other for _, other, _ in skipped)], problem)
        self._threads = max(self._executors) if spent_s * self._threads > _DEAR_MASK_S * len(cursors) else 1
        return problems

    def apply(self, logits: Tensor, first_line: int) -> None:
        start, end = self._lines.searchsorted([first_line, first_line + len(logits)])
        if start == end:
            return
        masks = self._masks[start:end].to(self._device, non_blocking=True)
        forbidden = ((masks[:, :, None] & self._bits) == 0).flatten(1)[:, : logits.shape[1]]
        if end - start == len(logits):
            logits.masked_fill_(forbidden, -torch.inf)
        else:
            lines = upload(self._lines[start:end] - first_line, self._device)
            logits.index_copy_(0, lines, logits.index_select(0, lines).masked_fill_(forbidden, -torch.inf))


def _reason(error: str) -> str:
    """Without the place and the excerpt, which are those of a grammar that the user may not have written."""
    text = " ".join(re.split(r"\n *\d+ \|", error)[0].split())
    text = re.sub(r"^at \d+\(\d+\): | <non-verbose/>", "", text)
    return "no text can match it" if text.startswith("NoExtension") else f"{text:.300}"
