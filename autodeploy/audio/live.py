"""Transcribes audio while it is being spoken. What is not yet settled is heard again as more of it arrives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from autodeploy.audio.handle import TranscriptionHandle
from autodeploy.audio.pauses import is_between_words, is_quiet_from, nearest_gap
from autodeploy.audio.recording import REACH_S
from autodeploy.audio.transcript import Segment, Transcript

_SETTLED_S = 2.0  # a segment is settled once another follows it, and so much audio
_PAUSE_S = 1.5  # or once the speaker has paused for this long
_PATIENCE_S = 20.0  # until so much is unsettled, a cut waits for a breath: elsewhere it can double or clip a word
_ONSET_S = 3.0  # of audio with no words, this much may be the start of some
_SURE_OF_LANGUAGE, _LANGUAGE_S = 0.8, 3.0


class Live:
    """`feed` may be called while `update` waits."""

    def __init__(self, submit: Callable[..., TranscriptionHandle], rate: int, **options: Any) -> None:
        """`submit` is an engine's `transcribe_async`."""
        self._submit, self._rate, self._options = submit, rate, options
        self._blocks = [np.empty(0, np.float32)]
        self._offset, self._settled_s = 0, 0.0
        self.unheard_s = 0.0
        self.detected: Transcript | None = None
        """The result that fixed the language, if none was given."""

    def feed(self, samples: np.ndarray) -> None:
        self._blocks.append(samples)
        self.unheard_s += len(samples) / self._rate

    async def update(self, ended: bool) -> tuple[list[Segment], Segment | None]:
        """The segments that are newly settled, and the rest as one."""
        samples, self.unheard_s = np.concatenate(self._blocks), 0.0
        self._blocks = [samples]
        options = self._options | ({"language": self.detected.language} if self.detected else {})
        handle = self._submit((samples, self._rate), **options)
        try:
            result = await handle
        finally:
            handle.abort()
        count, used = (len(result.segments), len(samples)) if ended else self._settle(result.segments, samples)
        if (probability := result.language_probability) is not None and (
            count or (probability >= _SURE_OF_LANGUAGE and result.duration >= _LANGUAGE_S)
        ):
            self.detected = result
        segments = [self._placed(segment) for segment in result.segments]
        self._blocks[0], self._offset = samples[used:], self._offset + used
        self._settled_s = segments[count - 1].end if count else self._settled_s
        if not (rest := segments[count:]):
            return segments, None
        return segments[:count], dataclasses.replace(rest[0], end=rest[-1].end, text="".join(one.text for one in rest))

    def _settle(self, segments: list[Segment], samples: np.ndarray) -> tuple[int, int]:
        """How many segments are settled, and how many samples are done with."""
        rate, length_s = self._rate, len(samples) / self._rate
        if length_s > _PAUSE_S and is_quiet_from(samples, len(samples) - round(_PAUSE_S * rate), rate):
            return len(segments), len(samples) - round(REACH_S * rate)
        if not segments:
            return 0, max(len(samples) - round(_ONSET_S * rate), 0)
        # One segment with a long time after it is followed by something that is not speech.
        lone = length_s - segments[-1].end > 3 * _ONSET_S
        ends_s = [one.end for one in (segments if lone else segments[:-1]) if one.end <= length_s - _SETTLED_S]
        gaps = [nearest_gap(samples, round(end_s * rate), round(REACH_S * rate), rate) for end_s in ends_s]
        cuts = list(enumerate(gaps, 1))
        clean = [(count, at) for count, at in cuts if is_between_words(samples, at, rate)]
        if clean and length_s - clean[-1][1] / rate < _PATIENCE_S:
            return clean[-1]
        return cuts[-1] if cuts and length_s >= _PATIENCE_S else (0, 0)

    def _placed(self, segment: Segment) -> Segment:
        start, end = (
            max(round(self._offset / self._rate + s, 3), self._settled_s) for s in (segment.start, segment.end)
        )
        return dataclasses.replace(segment, start=start, end=end)
