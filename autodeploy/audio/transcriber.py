"""Runs an engine's transcriptions, as tasks of one event loop. Its thread exists only while there are some."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import torch

from autodeploy.audio.features import Batcher, Features
from autodeploy.audio.handle import Progress, TranscriptionHandle
from autodeploy.audio.listening import Listener
from autodeploy.audio.options import TranscribeOptions
from autodeploy.audio.recording import Recording
from autodeploy.audio.sources import blocks_of, is_single, may_stall
from autodeploy.audio.supply import Supply
from autodeploy.audio.transcript import Transcript
from autodeploy.errors import AudioError, AutoDeployError, EngineError, OptionError, first_line
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.speech import SpeechFormat, read_speech_format

_MAX_RECORDINGS = 256  # being read at once; the others wait
_MAX_PIECES = 128
_STARTS_PER_TURN = 4


class Transcriber:
    """Every `LLM` has one, and passes itself to each call: a reference kept here would delay its collection."""

    def __init__(self, source: ModelSource, tokenizer: Any, device: torch.device) -> None:
        self._tokenizer, self._device = tokenizer, device
        self._lock = threading.Lock()
        self._shift: _Shift | None = None
        self._features: Features | None = None
        self._speech: SpeechFormat | tuple[type[AutoDeployError], str]
        try:
            self._speech = read_speech_format(source)
        except AutoDeployError as error:
            self._speech = type(error), str(error)

    @property
    def speech(self) -> SpeechFormat:
        """Raises the reason if the model cannot transcribe."""
        if isinstance(self._speech, tuple):
            raise self._speech[0](self._speech[1])
        if self._tokenizer is None:
            raise OptionError("This engine has no tokenizer, so it cannot transcribe. Pass `tokenizer` to LLM.")
        return self._speech

    def transcribe(self, llm: Any, audio: Any, options: dict[str, Any]) -> Any:
        single = is_single(audio)
        handles = self.submit(llm, [audio] if single else list(audio), False, options)
        results: list[Transcript | AudioError] = []
        try:
            for handle in handles:
                try:
                    results.append(handle.result())
                except AudioError as error:
                    if single:
                        raise
                    results.append(error)
        finally:
            for handle in handles:
                handle.abort()
        if failed := [index for index, result in enumerate(results) if isinstance(result, AudioError)]:
            failure = AudioError(
                f"Audio {failed[0]}: {results[failed[0]]} {len(failed)} of {len(results)} failed. "
                "This error's `results` has each one's transcript or error."
            )
            failure.results = results
            raise failure
        return results[0] if single else results

    def submit(
        self, llm: Any, recordings: list[Any], streaming: bool, given: dict[str, Any]
    ) -> list[TranscriptionHandle]:
        """All or none: every argument is checked before the first recording is started."""
        llm.check_health()
        speech, options = self.speech, TranscribeOptions.checked(**given)
        language = speech.language_code(options.language) if options.language else speech.default_language
        listener = Listener(
            speech, self._tokenizer.backend_tokenizer, llm.options.max_seq_len, options, llm.generate_async
        )
        # Otherwise a clip's one request finds the language too. A prompt would sway that, and a temperature sample it.
        detect_first = listener.has_prompt or options.temperature > 0
        rate, window = speech.spectrum.sample_rate, speech.spectrum.window
        supplies = [
            Supply(blocks_of(audio, options.sample_rate, rate, options.max_duration_s), may_stall(audio), window, rate)
            for audio in recordings
        ]

        async def work(supply: Supply, progress: Progress, shift: _Shift) -> None:
            async with shift.recordings:
                async with shift.turnstile:  # or the encoder would idle until every recording had been opened
                    await asyncio.sleep(0)
                self._features = self._features or Features(speech.spectrum, self._device)
                features = shift.batcher = shift.batcher or Batcher(self._features)
                recording = Recording(
                    speech.spectrum, features, listener, language, detect_first, streaming, progress.publish
                )
                try:
                    await recording.transcribe(supply, shift.pieces)
                except BaseException:
                    supply.abandon()
                    raise

        handles = []
        for supply in supplies:
            progress = Progress(language)
            cancel = self._start(functools.partial(work, supply, progress), progress)
            handles.append(TranscriptionHandle(progress, streaming, cancel))
        return handles

    def _start(self, work: Callable[["_Shift"], Coroutine[Any, Any, None]], progress: Progress) -> Callable[[], None]:
        with self._lock:
            shift = self._shift = self._shift or _Shift()
            shift.count += 1
        tasks = shift.tasks

        def begin() -> None:
            tasks[progress] = shift.loop.create_task(work(shift))
            tasks[progress].add_done_callback(end)

        def end(task: "asyncio.Task[None]") -> None:
            del tasks[progress]
            error = None if task.cancelled() else task.exception()
            progress.end("cancelled" if task.cancelled() else "stop", error and _plain(error))
            with self._lock:
                shift.count -= 1
                if not shift.count:
                    self._shift = None
                    shift.loop.stop()

        shift.loop.call_soon_threadsafe(begin)
        return functools.partial(_cancel, shift.loop, tasks, progress)


class _Shift:
    """A thread and its loop, from when there is work until there is none."""

    def __init__(self) -> None:
        self.loop, self.count = asyncio.new_event_loop(), 0
        self.tasks: dict[Progress, asyncio.Task[None]] = {}
        self.recordings, self.pieces = asyncio.Semaphore(_MAX_RECORDINGS), asyncio.Semaphore(_MAX_PIECES)
        self.turnstile = asyncio.Semaphore(_STARTS_PER_TURN)
        self.batcher: Batcher | None = None
        threading.Thread(target=self._run, name="autodeploy-audio", daemon=True).start()

    def _run(self) -> None:
        try:
            self.loop.run_forever()
        finally:
            self.loop.close()


def _cancel(loop: asyncio.AbstractEventLoop, tasks: dict[Progress, Any], progress: Progress) -> None:
    with suppress(RuntimeError):  # the loop has closed, so the task has ended
        loop.call_soon_threadsafe(lambda: progress in tasks and tasks[progress].cancel())


def _plain(error: BaseException) -> AutoDeployError:
    """The first failure, without the frames that hold samples and lead to the engine."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, AutoDeployError):
        plain = type(error)(*error.args)
        plain.__cause__ = error.__cause__
    else:
        plain = EngineError(f"The transcription failed: {type(error).__name__}: {first_line(error)}")
        plain.__cause__ = error
    return plain
