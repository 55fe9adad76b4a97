"""How a request generates."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import OptionError
from autodeploy.runtime.guided import GuidedDecodingParams
from autodeploy.validation import flag, integer, number, require_known

MAX_N = 1024
MAX_LOGPROBS = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_BIASES = 1024
_GREEDY_BELOW = 1e-5  # logits / temperature would overflow
_FLAGS = ("include_stop_str_in_output", "ignore_eos", "detokenize", "add_special_tokens", "skip_special_tokens")


@dataclass(kw_only=True)
class SamplingParams:
    """Greedy unless `temperature`, `top_k`, `top_p` or `min_p` is set. docs/api.md describes each field."""

    max_tokens: int | None = 32
    min_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    end_id: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    logits_processor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    def __new__(cls, **options: Any) -> "SamplingParams":
        require_known("sampling parameter", options, cls)
        return super().__new__(cls)

    def checked(self, vocab_size: int) -> "SamplingParams":
        """A private copy with every value checked, and with collections in one form. Raises `OptionError`."""
        require_known("sampling parameter", vars(self), self)
        own = copy.copy(self)

        def check(name: str, rule: Callable[..., Any], *bounds: Any, **options: Any) -> None:
            if (value := getattr(self, name)) is not None:
                setattr(own, name, rule(name, value, *bounds, **options))

        check("max_tokens", integer, 1)
        check("min_tokens", integer, 0, own.max_tokens)
        check("temperature", number, 0, 1e6)
        check("top_k", integer, -1)
        check("top_p", number, 0, 1)
        check("min_p", number, 0, 1)
        check("seed", integer, -(2**63), 2**64 - 1)
        check("repetition_penalty", number, 1e-3, 1e3)
        check("presence_penalty", number, -1e3, 1e3)
        check("frequency_penalty", number, -1e3, 1e3)
        check("end_id", integer, -1, vocab_size - 1)
        check("truncate_prompt_tokens", integer, 1)
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(value := getattr(self, name), bool):
                setattr(own, name, 0 if value else None)
            else:
                check(name, integer, 0, MAX_LOGPROBS)
        for name in _FLAGS:
            flag(name, getattr(self, name))
        own.n = integer("n", self.n, 1, MAX_N)

        own.stop = _listed("stop", self.stop, MAX_STOPS, lambda value: isinstance(value, str))
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in own.stop):
            raise OptionError(f"Each stop must be a string of 1 to {MAX_STOP_LENGTH} characters.")
        stop_ids = _listed("stop_token_ids", self.stop_token_ids, MAX_STOPS)
        own.stop_token_ids = [integer("A stop token id", token, 0, vocab_size - 1) for token in stop_ids]
        own.logits_processor = _listed("logits_processor", self.logits_processor, MAX_STOPS, callable)
        if not all(map(callable, own.logits_processor)):
            raise OptionError("logits_processor must be a function or a list of functions.")
        biases = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
            raise OptionError(f"logit_bias must be a dict from at most {MAX_BIASES} token ids to numbers.")
        own.logit_bias = {
            integer("A logit_bias token id", token, 0, vocab_size - 1): number("A logit bias", bias, -1e30, 1e30)
            for token, bias in biases.items()
        }
        if (guide := self.guided_decoding) is not None:
            if not isinstance(guide, GuidedDecodingParams):
                raise OptionError(f"guided_decoding must be a GuidedDecodingParams, not {type(guide).__name__}.")
            if own.ignore_eos or own.min_tokens:
                raise OptionError("Structured output ends where its grammar does: drop ignore_eos and min_tokens.")
            own.guided_decoding = GuidedDecodingParams(grammar=guide.as_lark())
        return own

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None and self.top_k is None and self.top_p is None and self.min_p is None:
            return True
        return (self.temperature is not None and self.temperature < _GREEDY_BELOW) or self.top_k == 1 or self.top_p == 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1))


def _listed(name: str, value: Any, most: int, is_single: Callable[[Any], bool] = lambda value: False) -> list[Any]:
    if value is None or is_single(value):
        return [] if value is None else [value]
    if not isinstance(value, list | tuple | set | frozenset | range) or len(value) > most:
        raise OptionError(f"{name} must be a list of at most {most} items, not {value!r:.60}.")
    return list(value)
