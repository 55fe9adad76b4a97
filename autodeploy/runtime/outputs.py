"""Results. Each is a snapshot: it does not change when more tokens arrive."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes three times as long to make
class Logprob:
    """Of the model's own distribution: before temperature, penalties and biases. The likeliest token has rank 1."""

    logprob: float
    rank: int


TokenLogprobs = dict[int, Logprob]
"""For one position: the token that is there, and then the likeliest ones."""


def _copied_when_read(name: str) -> property:
    """A field that also takes `(a list that only grows, a length)`. Copies for every update would cost its square."""

    def read(output: Any) -> Any:
        if type(value := output.__dict__[name]) is tuple:
            value = output.__dict__[name] = value[0][: value[1]]
        return value

    def write(output: Any, value: Any) -> None:
        output.__dict__[name] = value

    return property(read, write)


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The stop string or stop token id that ended it. None for the model's own end of sequence."""
    logprobs: list[TokenLogprobs] | None
    prompt_logprobs: list[TokenLogprobs | None] | None
    text_diff: str = field(repr=False, compare=False)
    """What is new since the stream's previous result."""
    token_ids_diff: list[int] = field(repr=False, compare=False)
    logprobs_diff: list[TokenLogprobs] | None = field(repr=False, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


for _name in ("token_ids", "logprobs", "prompt_logprobs"):
    setattr(CompletionOutput, _name, _copied_when_read(_name))


@dataclass(slots=True)
class RequestOutput:
    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    cached_tokens: int = 0
    """Prompt tokens that were found in the cache."""
    encoder_prompt_token_ids: list[int] | None = None
    """The text that the model's encoder read, if it read one. `prompt_token_ids` are then the decoder's."""


def acceptance_length(drafts: int, accepted_tokens: int) -> float | None:
    """A step yields a token of the model's own after those that it accepts."""
    return 1 + accepted_tokens / drafts if drafts else None
