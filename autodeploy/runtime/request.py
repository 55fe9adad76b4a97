"""What the engine's thread and a request's readers share. The engine only appends, so readers need no lock."""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from autodeploy.custom_ops.sampling import SEED_BITS
from autodeploy.runtime.grammar import Grammar
from autodeploy.runtime.outputs import FinishReason, TokenLogprobs
from autodeploy.runtime.params import SamplingParams
from autodeploy.runtime.sources import Source
from autodeploy.runtime.text import Detokenizer, Text


@dataclass(eq=False, slots=True)
class Request:
    id: int
    prompt: np.ndarray
    params: SamplingParams
    """From `SamplingParams.checked`."""
    max_length: int
    """Of the prompt and an output together."""
    stop_ids: Collection[int] = ()
    streaming: bool = False
    tokenizer: Tokenizer | None = None
    """None when no text is wanted."""
    grammar: Grammar | None = None
    source: Source | None = None
    """For the encoder. `prompt` is then the decoder's."""
    completions: list["Completion"] = field(init=False)
    prompt_logprobs: list[TokenLogprobs | None] = field(default_factory=lambda: [None])
    cached_tokens: int | None = None
    error: BaseException | None = None
    """Set before the finish reasons that it causes."""
    waiters: list[Any] = field(default_factory=list)
    """Threading events and asyncio futures, each woken once, at the next change."""

    def __post_init__(self) -> None:
        self.completions = [Completion(index, _seed(self.params, index)) for index in range(self.params.n)]

    @property
    def done(self) -> bool:
        if self.error is not None:
            return True
        return self.completions[-1].finish_reason is not None and all(c.finish_reason for c in self.completions)

    def new_text(self) -> Text | None:
        if self.tokenizer is None:
            return None
        detokenizer = Detokenizer(self.tokenizer, self.prompt[-64:].tolist(), self.params.skip_special_tokens)
        return Text(detokenizer, self.params.stop or (), self.params.include_stop_str_in_output)

    def is_text(self, token: int) -> bool:
        """A token that ends a sequence is among its token ids, but not in its text."""
        return token not in self.stop_ids or self.params.include_stop_str_in_output


@dataclass(eq=False, slots=True)
class Completion:
    """One of a request's `n` outputs. The engine writes a token's logprobs, the token, and last a finish reason."""

    index: int
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    text: Text | None = None
    """Kept by the engine only when it must look for stop strings. Otherwise the reader makes the text."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


def _seed(params: SamplingParams, index: int) -> int:
    if params.is_greedy:
        return 0
    if params.seed is None:
        return secrets.randbits(SEED_BITS)
    return int.from_bytes(hashlib.sha256(f"{params.seed}/{index}".encode()).digest()) % 2**SEED_BITS
