"""Transcribes one recording of any length. Its pieces run at the same time, and their text is passed on in order."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autodeploy.audio.features import Batcher
from autodeploy.audio.listening import Heard, Language, Listener, Place
from autodeploy.audio.pauses import Piece, nearest_gap, sound_of
from autodeploy.audio.supply import Supply
from autodeploy.audio.transcript import Segment, Transcript
from autodeploy.frontend.speech import Spectrum
from autodeploy.runtime.sources import EncoderInput

LOOKAHEAD = 16  # pieces of one recording; this is what bounds its memory
REACH_S = 0.3  # how far from a timestamp the gap between two words is looked for
_LEAST_STEP_S = 0.5


class _Input(NamedTuple):
    features: EncoderInput
    onset_s: float


@dataclass
class _Part:
    """What a piece has yielded and has not been passed on."""

    end: int
    heard: Heard = field(default_factory=Heard)
    earlier: list[Segment] = field(default_factory=list)
    """From its windows before the one in `heard`."""
    num_passed: int = 0
    done: bool = False


class Recording:
    """A piece that ends at a pause stands alone. Any other leaves its last words to the next, which waits for them."""

    def __init__(
        self,
        spectrum: Spectrum,
        features: Batcher,
        listener: Listener,
        language: str | None,
        detect_first: bool,
        streaming: bool,
        publish: Callable[[Transcript], None],
    ) -> None:
        self._rate, self._window = spectrum.sample_rate, spectrum.window
        self._features, self._listener, self._publish = features, listener, publish
        self._language: Language | None = (language, None) if language else None
        self._detect_first, self._streaming = detect_first, streaming
        self._parts: deque[_Part] = deque()
        self._lookahead = asyncio.Semaphore(LOOKAHEAD)
        self._segments: list[Segment] = []
        self._text, self._num_done = "", 0
        self._shown = Transcript(language=language)

    async def transcribe(self, supply: Supply, places: asyncio.Semaphore) -> None:
        """`places` bounds the pieces of all recordings together."""
        before = None
        async with asyncio.TaskGroup() as group:
            while True:
                await self._lookahead.acquire()
                await places.acquire()
                try:
                    piece, first = await supply.next(), None
                    if self._language is None and (self._detect_first or not piece.is_last):
                        first = await self._input(piece.samples)
                        self._language = await self._listener.detect(first.features) if first else None
                except BaseException:
                    places.release()
                    raise
                self._parts.append(part := _Part(piece.offset + len(piece.samples)))
                task = group.create_task(self._hear(piece, part, before or first, self._language))
                task.add_done_callback(lambda _: places.release())
                before = None if piece.ends_clean else task
                if piece.is_last:
                    break

    async def _input(self, window: np.ndarray) -> _Input | None:
        sound = sound_of(window, self._rate, skip_steady=self._listener.is_gated)
        return sound and _Input(EncoderInput(await self._features.of(sound.samples)), sound.onset_s)

    async def _hear(
        self,
        piece: Piece,
        part: _Part,
        start: "asyncio.Task[np.ndarray] | _Input | None",
        language: Language | None,
    ) -> np.ndarray:
        """Returns the samples that it leaves to the next piece.

        `start` is the task that leaves some to this one, or else its features, if they have been encoded already.
        """

        def show(heard: Heard) -> None:
            part.heard = heard
            self._pass_on()

        rest = np.concatenate((await start, piece.samples)) if isinstance(start, asyncio.Task) else piece.samples
        while len(rest) and (piece.ends_clean or len(rest) >= self._window):
            window, ends_clean = rest[: self._window], piece.ends_clean and len(rest) <= self._window
            given = start if isinstance(start, _Input) else await self._input(window)
            heard, start = Heard(), None
            if given:
                start_s = (part.end - len(rest)) / self._rate
                place = Place(start_s, len(window) / self._rate, given.onset_s, ends_clean)
                is_shown = self._streaming and part is self._parts[0]
                heard = await self._listener.listen(given.features, place, language, show if is_shown else None)
            part.earlier += heard.segments
            language = language or heard.language
            show(Heard(language=language))
            rest = rest[self._used(window, ends_clean, heard) :]
        part.done, part.end = True, part.end - len(rest)
        self._pass_on()
        return rest

    def _used(self, window: np.ndarray, ends_clean: bool, heard: Heard) -> int:
        reach, least = round(REACH_S * self._rate), round(_LEAST_STEP_S * self._rate)
        if heard.resume_s is None:  # with no text, the first word of some speech may lie on the cut
            return len(window) - (0 if ends_clean or heard.segments else len(window) // 15)
        used = max(nearest_gap(window, round(heard.resume_s * self._rate), reach, self._rate), least)
        return len(window) if ends_clean and len(window) - used < least else used

    def _pass_on(self) -> None:
        open_text, shown = "", self._shown
        language = (shown.language, shown.language_probability) if shown.language else None
        while self._parts:
            part = self._parts[0]
            for segment in (part.earlier + part.heard.segments)[part.num_passed :]:
                part.num_passed += 1
                self._append(segment)
            if self._text or part.heard.open_text:
                language = language or part.heard.language
            if not part.done:
                open_text = part.heard.open_text
                break
            self._num_done = self._parts.popleft().end
            self._lookahead.release()
        text, duration = (self._text + open_text).lstrip(), round(self._num_done / self._rate, 3)
        text = max(text, shown.text, key=len)
        if (len(text), len(self._segments), duration) != (len(shown.text), len(shown.segments), shown.duration):
            code, probability = language or (None, None)
            self._shown = Transcript(text, code, probability, self._segments[:], duration)
            self._publish(self._shown)

    def _append(self, segment: Segment) -> None:
        if self._segments and segment.start < (last := self._segments[-1].end):  # a window began a little early
            segment = dataclasses.replace(segment, start=last, end=max(segment.end, last))
        self._segments.append(segment)
        self._text += segment.text
