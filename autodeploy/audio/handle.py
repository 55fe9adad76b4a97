"""The caller's side of a transcription: waiting, streaming and cancelling, from any thread or event loop."""

import asyncio
import dataclasses
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any

from autodeploy.audio.transcript import Transcript


def _signal() -> "Future[None]":
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter that gives up cannot cancel it
    return future


class Progress:
    """What a transcription and its readers share. Only the transcription writes."""

    def __init__(self, language: str | None) -> None:
        self.first = self.latest = Transcript(language=language)
        self.changed, self.ended = _signal(), _signal()
        self.error: BaseException | None = None

    def publish(self, transcript: Transcript) -> None:
        self.latest = transcript
        changed, self.changed = self.changed, _signal()
        changed.set_result(None)

    def end(self, reason: Any, error: BaseException | None = None) -> None:
        self.error = error
        self.publish(dataclasses.replace(self.latest, finish_reason=reason))
        self.ended.set_result(None)


class TranscriptionHandle:
    """A submitted recording. Dropping the last reference to it cancels the work."""

    def __init__(self, progress: Progress, streaming: bool, cancel: Callable[[], None]) -> None:
        self._progress, self._streaming, self._cancel = progress, streaming, cancel
        self._taken = progress.first  # the work has started, and may have ended
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self.abort()

    @property
    def finished(self) -> bool:
        return self._progress.latest.finished

    def abort(self) -> None:
        """It then finishes with the reason "cancelled" and the text so far, unless it had finished already."""
        if not self.finished:
            self._cancel()

    def result(self, timeout: float | None = None) -> Transcript:
        """The finished result. After `timeout` seconds, raises `TimeoutError` and leaves the work running."""
        try:
            self._progress.ended.result(timeout and min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            raise TimeoutError(f"The transcription is still running after {timeout} s.") from None
        return self._checked(self._progress.latest)

    async def aresult(self) -> Transcript:
        await asyncio.wrap_future(self._progress.ended)
        return self._checked(self._progress.latest)

    def __await__(self) -> Any:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Transcript]:
        return self

    def __next__(self) -> Transcript:
        """All that has arrived since the last result. The final result, and no other, has `finished` set."""
        while signal := self._awaited():
            signal.result()
        return self._take(StopIteration)

    def __aiter__(self) -> AsyncIterator[Transcript]:
        return self

    async def __anext__(self) -> Transcript:
        while signal := self._awaited():
            await asyncio.wrap_future(signal)
        return self._take(StopAsyncIteration)

    def _awaited(self) -> "Future[None] | None":
        signal, latest = self._progress.changed, self._progress.latest  # in this order, no change is missed
        return None if latest.finished or (self._streaming and latest is not self._taken) else signal

    def _take(self, stop: type[Exception]) -> Transcript:
        with self._lock:
            before, self._taken = self._taken, (latest := self._progress.latest)
        if before.finished:
            raise stop
        return dataclasses.replace(self._checked(latest), text_diff=latest.text[len(before.text) :])

    def _checked(self, transcript: Transcript) -> Transcript:
        if transcript.finished and (error := self._progress.error) is not None:
            raise type(error)(*error.args) from error.__cause__
        return transcript
