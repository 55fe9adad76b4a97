"""Transcribes one window, with as many requests to the engine as that takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from autodeploy.audio.options import TranscribeOptions
from autodeploy.audio.reading import Reader, Reading, Span
from autodeploy.audio.transcript import Segment
from autodeploy.errors import EngineError, OptionError
from autodeploy.frontend.speech import SpeechFormat
from autodeploy.runtime.handle import RequestHandle
from autodeploy.runtime.outputs import CompletionOutput
from autodeploy.runtime.scripts import MAX_OPENING, Script, ScriptedParams
from autodeploy.runtime.sources import EncoderInput

Generate = Callable[[Any, ScriptedParams, bool], RequestHandle]
Language = tuple[str, float | None]
"""A code, and its probability if it was detected."""

_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Text that is likelier than these stands, although the model expected no speech. It mostly invents stock phrases.
_PHRASE_LOGPROB, _SPEECH_LOGPROB, _PHRASE_TOKENS = -0.5, -1.0, 16


class Place(NamedTuple):
    """A window within its recording."""

    start_s: float
    length_s: float
    onset_s: float
    ends_clean: bool


@dataclass
class Heard:
    """What stands so far."""

    segments: list[Segment] = field(default_factory=list)
    open_text: str = ""
    """Of a segment that has not ended."""
    language: Language | None = None
    resume_s: float | None = None


@dataclass
class _Said:
    """A window's transcript so far, over all its attempts."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    no_speech_prob: float = 0.0


class Listener:
    def __init__(
        self,
        speech: SpeechFormat,
        tokenizer: Tokenizer,
        max_seq_len: int,
        options: TranscribeOptions,
        generate: Generate,
    ) -> None:
        self._speech, self._tokenizer, self._options, self._generate = speech, tokenizer, options, generate
        if options.task != "transcribe" and not speech.tasks:
            raise OptionError("This model knows only English, so it cannot translate. Use a multilingual one.")
        self._context = self._encoded_prompt(max_seq_len // 2 - 1)
        room = max_seq_len - len(self._context) - 1 - MAX_OPENING
        if room < 1:
            raise OptionError(f"max_seq_len={max_seq_len} leaves no room for a transcript. Raise it.")
        self._max_tokens = min(options.max_tokens or room, room)

    @property
    def has_prompt(self) -> bool:
        return bool(self._context)

    @property
    def is_gated(self) -> bool:
        return self._options.no_speech_threshold is not None

    async def detect(self, features: EncoderInput) -> Language | None:
        """None if the model hears no speech."""
        script = Script(self._speech.alphabet, False, self._opening(None, False)[:1])
        handle, scores = self._submit(features, [self._speech.start], script, 1, 0.0, False)
        output = (await handle).outputs[0]
        return None if self._doubts(math.exp(scores[0][1])) else self._language(output, scores)

    async def listen(
        self,
        features: EncoderInput,
        place: Place,
        language: Language | None,
        show: Callable[[Heard], None] | None,
    ) -> Heard:
        """`show` is told of progress. A cut inside speech can be mended only with timestamps."""
        speech, options, said = self._speech, self._options, _Said()
        timed = options.timestamps or not place.ends_clean
        reader = Reader(
            speech.alphabet,
            speech.timestamp_s,
            place.length_s,
            place.ends_clean,
            timed,
            options.guard_loops,
            self._max_tokens,
        )
        reading, head = Reading(), [*self._context, speech.start]
        for attempt, temperature in enumerate(
            (options.temperature, *(max(one, options.temperature) for one in _RETRY_TEMPERATURES))
        ):
            # The opening is generated, not given: its first step is where the model says whether there is speech.
            opening, kept = self._opening(language, timed), reading.retry_from or 0
            if attempt:
                head, opening = [*self._context, speech.start, *(ids.start for ids in opening)], ()
            script = Script(speech.alphabet, timed, opening, tuple(said.tokens[:kept]))
            count = len(opening) + self._max_tokens - kept
            prompt = [*head, *script.resumed]
            handle, scores = self._submit(features, prompt, script, count, temperature, bool(show), attempt)
            try:
                async for result in handle:
                    output = result.outputs[0]
                    if output.finish_reason == "cancelled":
                        raise EngineError("The engine cancelled a window.")
                    if not attempt:
                        said.no_speech_prob, language = (
                            math.exp(scores[0][1]),
                            language or self._language(output, scores),
                        )
                    tokens = output.token_ids[len(opening) :]
                    said.tokens[kept:], said.temperatures[kept:] = tokens, [temperature] * len(tokens)
                    said.logprobs[kept:] = [pair[0] for pair in scores[len(opening) : len(output.token_ids)]]
                    if (reading := reader.read(said.tokens, result.finished, kept)).final:
                        break
                    if show and not attempt and not self._doubts(said.no_speech_prob):
                        show(self._heard(reading, said, place, language))
            finally:
                handle.abort()
            if reading.retry_from is None or self._doubts(said.no_speech_prob):
                break
        if self._doubts(said.no_speech_prob):
            logprobs = said.logprobs[: reading.spans[-1].stop] if reading.spans else [-math.inf]
            least = _SPEECH_LOGPROB if len(logprobs) > _PHRASE_TOKENS else _PHRASE_LOGPROB
            if reading.looped or np.mean(logprobs) < least:
                return Heard()
        return self._heard(reading, said, place, language)

    def _encoded_prompt(self, most: int) -> list[int]:
        """Without the tokenizer's added tokens, so that the text of a mark stays text."""
        if not (text := (self._options.prompt or "").strip()):
            return []
        if self._speech.previous is None:
            raise OptionError("This model's generation config has no prev_sot_token_id, so it cannot take a prompt.")
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(f" {text}")
        ids = [token.id for word, _ in words for token in self._tokenizer.model.tokenize(word)]
        return [self._speech.previous, *ids[-max(most, 1) :]]

    def _opening(self, language: Language | None, timestamps: bool) -> tuple[range, ...]:
        speech, ids = self._speech, []
        if speech.languages:
            choices = [speech.languages[language[0]]] if language else speech.languages.values()
            ids = [(min(choices), max(choices)), (speech.tasks[self._options.task],) * 2]
        ids += [] if timestamps else [(speech.alphabet.no_timestamps,) * 2]
        return tuple(range(first, last + 1) for first, last in ids)

    def _submit(
        self,
        features: EncoderInput,
        ids: list[int],
        script: Script,
        count: int,
        heat: float,
        streaming: bool,
        attempt: int = 0,
    ) -> tuple[RequestHandle, list[list[float]]]:
        sampling: dict[str, Any] = {"temperature": heat, "seed": self._options.seed + attempt, "detokenize": False}
        params = ScriptedParams(script=script, max_tokens=count, end_id=script.alphabet.end, **sampling)
        return self._generate({"encoder_input": features, "prompt_token_ids": ids}, params, streaming), params.scores

    def _doubts(self, no_speech_prob: float) -> bool:
        return self._options.no_speech_threshold is not None and no_speech_prob > self._options.no_speech_threshold

    def _language(self, output: CompletionOutput, scores: list[list[float]]) -> Language:
        token = output.token_ids[0]
        code = next(code for code, one in self._speech.languages.items() if one == token)
        return code, math.exp(scores[0][0])

    def _heard(self, reading: Reading, said: _Said, place: Place, language: Language | None) -> Heard:
        heard = Heard(resume_s=reading.resume_s)
        for span in reading.spans:
            words = [token for token in said.tokens[span.first : span.stop] if token < self._speech.alphabet.end]
            text = self._tokenizer.decode(words, skip_special_tokens=False)
            if span.end_s is None:
                heard.open_text = text.rstrip("\ufffd").rstrip()  # a character may be incomplete
            elif text.strip():
                heard.segments.append(self._segment(span, text.rstrip(), said, place))
        heard.language = language if heard.segments or heard.open_text else None
        return heard

    def _segment(self, span: Span, text: str, said: _Said, place: Place) -> Segment:
        part = slice(span.first, span.stop)
        start_s, end_s = span.start_s, span.end_s or 0
        if start_s + 1 < place.onset_s < end_s:  # the model must start within a second, however late the speech does
            start_s = place.onset_s
        start, end = (round(place.start_s + time_s, 3) for time_s in (start_s, end_s))
        tokens, logprobs = [one for one in said.tokens[part] if one != self._speech.alphabet.end], said.logprobs[part]
        scores = (sum(logprobs) / len(logprobs), said.no_speech_prob, said.temperatures[part][-1])
        return Segment(start, end, text, tokens, *scores, span.truncated)
