"""Turns what users pass as a prompt into a checked request."""

import itertools
import numbers
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autodeploy.errors import OptionError
from autodeploy.frontend.info import ModelInfo
from autodeploy.prompts.encoder import Sources
from autodeploy.runtime.grammar import Grammar, GrammarCompiler
from autodeploy.runtime.params import SamplingParams
from autodeploy.runtime.request import Request
from autodeploy.runtime.sources import Source

MAX_PROMPT_CHARACTERS = 2**26
_MAX_CHARACTERS_PER_TOKEN = 256  # text longer than this for each token that fits is refused without being tokenised
_NO_TOKENIZER = "This engine has no tokenizer, so {}. Pass `tokenizer` to LLM, or {}."


def is_single(inputs: Any) -> bool:
    """Whether `inputs` is one prompt rather than several."""
    if hasattr(inputs, "ndim") and getattr(inputs.dtype, "kind", "") not in ("U", "O"):
        return inputs.ndim < 2
    if isinstance(inputs, str | bytes | Mapping) or not hasattr(inputs, "__iter__"):
        return True
    return isinstance(inputs, Sequence) and len(inputs) > 0 and isinstance(inputs[0], numbers.Number)


def require_plausible_length(characters: int, max_seq_len: int, truncated: bool) -> None:
    most = MAX_PROMPT_CHARACTERS if truncated else _MAX_CHARACTERS_PER_TOKEN * max_seq_len
    if characters > min(most, MAX_PROMPT_CHARACTERS):
        raise OptionError(f"The prompt has {characters:,} characters, far more than {max_seq_len} tokens hold.")


def _unpacked(prompt: Any) -> tuple[str | None, Any]:
    """The prompt's text, and its token ids or else that text."""
    if not isinstance(prompt, Mapping):
        return prompt if isinstance(prompt, str) else None, prompt
    if "multi_modal_data" in prompt:
        raise OptionError("Only text is supported: images, audio and video are not. Remove 'multi_modal_data'.")
    if "encoder_input" in prompt:
        raise OptionError("This model has no encoder. Remove 'encoder_input'.")
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise OptionError(f"A prompt's keys are 'prompt' and 'prompt_token_ids', not {list(prompt)!r:.80}.")
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if not isinstance(text, str | None):
        raise OptionError(f"'prompt' must be text, not {text!r:.60}. Give token ids as 'prompt_token_ids'.")
    return text, text if ids is None else ids


class Intake:
    def __init__(
        self, info: ModelInfo, tokenizer: Any, max_seq_len: int, lowered: bool, sources: Sources | None = None
    ) -> None:
        """`lowered`: it is the cache, not the model or the user, that set `max_seq_len`."""
        self._info, self._tokenizer, self._max_seq_len, self._lowered = info, tokenizer, max_seq_len, lowered
        self._sources = sources
        own_eos = getattr(tokenizer, "eos_token_id", None)
        self._eos_ids = {*info.eos_token_ids, *([own_eos] if own_eos is not None and own_eos < info.vocab_size else [])}
        self._ids = itertools.count(1)
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def check(self, params: Any) -> SamplingParams:
        if not isinstance(params := SamplingParams() if params is None else params, SamplingParams):
            raise OptionError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        params = params.checked(self._info.vocab_size)
        if params.stop and self._tokenizer is None:
            raise OptionError(_NO_TOKENIZER.format("it cannot find stop strings", "use stop_token_ids"))
        if params.stop and not params.detokenize:
            raise OptionError("Stop strings are found in the text, so they need detokenize=True.")
        if params.guided_decoding and self._tokenizer is None:
            raise OptionError(_NO_TOKENIZER.format("it cannot follow a grammar", "drop guided_decoding"))
        if params.guided_decoding and params.end_id not in (None, *self._eos_ids):
            raise OptionError("Structured output ends with one of the model's own EOS tokens: drop end_id.")
        return params

    def request(self, prompt: Any, params: SamplingParams, streaming: bool) -> tuple[Request, str | None]:
        """The request, and the prompt's text if it had any. `params` come from `check`."""
        if self._sources:
            text, source, ids = self._pair(prompt, params, self._sources)
        else:
            (text, prompt), source = _unpacked(prompt), None
            ids = self._ids_of(prompt, params, self._info.vocab_size, self._max_seq_len)

        room = self._max_seq_len - len(ids)
        if room < 1 or (self._lowered and (params.max_tokens or 0) > room):
            holder = "the cache" if self._lowered else "max_seq_len"
            whose, cut = ("decoder's ", "") if source else ("", "truncate_prompt_tokens or ")
            raise OptionError(
                f"The {whose}prompt has {len(ids)} tokens and max_tokens is {params.max_tokens}, but {holder} allows "
                f"{self._max_seq_len} in all. Shorten the prompt, or set {cut}a lower max_tokens."
            )
        decoder = self._tokenizer.backend_tokenizer if params.detokenize and self._tokenizer is not None else None
        max_length = len(ids) + min(params.max_tokens or room, room)
        stop_ids, grammar = self._stop_ids(params), self._grammar(params)
        return Request(next(self._ids), ids, params, max_length, stop_ids, streaming, decoder, grammar, source), text

    def _ids_of(self, prompt: Any, params: SamplingParams, vocab_size: int, limit: int) -> np.ndarray:
        if isinstance(prompt, str):
            prompt = self.encode(prompt, params.add_special_tokens, None if params.truncate_prompt_tokens else limit)
        return _checked_ids(prompt, vocab_size)[-(params.truncate_prompt_tokens or 0) :]

    def _pair(self, prompt: Any, params: SamplingParams, sources: Sources) -> tuple[str | None, Source, np.ndarray]:
        """The encoder's text, its input, and the decoder's prompt."""
        own = list(sources.info.start_ids)
        if isinstance(prompt, Mapping) and "encoder_input" in prompt:
            rest, prompt = {k: v for k, v in prompt.items() if k != "encoder_input"}, prompt["encoder_input"]
            if rest:
                given = _unpacked(rest)[1]
                own = own + self.encode(given, False, self._max_seq_len) if isinstance(given, str) else given
        elif sources.info.features:
            raise sources.wants_features()
        ids = _checked_ids(own, self._info.vocab_size)
        if sources.info.features:
            return None, sources.of_features(prompt), ids
        text, prompt = _unpacked(prompt)
        return text, sources.of_ids(self._ids_of(prompt, params, sources.info.vocab_size, sources.max_length)), ids

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if params.guided_decoding is None:
            return None
        with self._compiler_lock:
            if self._compiler is None:
                backend = self._tokenizer.backend_tokenizer
                self._compiler = GrammarCompiler(backend, self._info.vocab_size, self._eos_ids)
        return self._compiler.compile(params.guided_decoding.grammar)

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        own = frozenset(params.stop_token_ids or ())
        if params.ignore_eos or params.end_id == -1:
            return own
        return own | (self._eos_ids if params.end_id is None or params.guided_decoding else {params.end_id})

    def encode(self, text: str, add_special_tokens: bool, limit: int | None = None) -> list[int]:
        """Text that is far too long for `limit` tokens is refused at once."""
        if self._tokenizer is None:
            raise OptionError(_NO_TOKENIZER.format("it cannot take text", "give token ids"))
        require_plausible_length(len(text), limit or self._max_seq_len, truncated=limit is None)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(f"The prompt is not valid Unicode at character {error.start}.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False) if text else []


def _checked_ids(values: Any, vocab_size: int) -> np.ndarray:
    try:
        ids = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim == 1 and not len(ids):
        raise OptionError("The prompt is empty. Give at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise OptionError(f"A prompt is text or a list of integer token ids, not {values!r:.60}.")
    if (outside := (ids < 0) | (ids >= vocab_size)).any():
        raise OptionError(f"The prompt has the token id {ids[outside][0]}. Ids run from 0 to {vocab_size - 1}.")
    return ids.astype(np.int32)
