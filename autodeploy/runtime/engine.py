"""The engine's thread. Every request that it is given ends exactly once, also when the engine fails."""

import functools
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from autodeploy.errors import EngineError, first_line
from autodeploy.runtime.config import Limits
from autodeploy.runtime.delivery import Delivery
from autodeploy.runtime.handle import wake
from autodeploy.runtime.request import Request
from autodeploy.runtime.runner import Launched, Runner
from autodeploy.runtime.scheduler import Batch, Scheduler
from autodeploy.runtime.speculation.speculator import Speculator, Tally
from autodeploy.runtime.streams import keep_if_device_is_lost

MAX_PENDING_REQUESTS = 1_000_000
_TIMED_STEPS = 256
_JOIN_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    """These two count sequences: a request has `n`."""
    pages_in_use: int
    num_pages: int
    prompt_tokens: int
    prefix_hit_tokens: int
    generated_tokens: int
    preemptions: int
    steps: int
    step_ms: float
    """The mean over recent steps."""
    host_ms: float
    """The part of `step_ms` not spent waiting for a GPU."""
    encoded_inputs: int = 0
    """Those that the model's encoder has run on."""
    drafts: int = 0
    """Each is a run of tokens for one sequence."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    acceptance_length: float | None = None
    """The tokens that a sequence gets from a step in which it has a draft, on average."""

    def __getitem__(self, name: str) -> float:
        return vars(self)[name]


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        limits: Limits,
        on_end: Callable[[bool], None] = lambda clean: None,
        speculator: Speculator | None = None,
    ) -> None:
        """`on_end(ended_cleanly)` is called once the last step has ended, or has been given up."""
        self._on_end = on_end
        self._scheduler, self.limits, self._delivery = scheduler, limits, Delivery(scheduler)
        self._runner: Runner | None = runner
        self._speculator, self._tally = speculator, speculator.tally if speculator else Tally()
        self._inbox: queue.SimpleQueue[list[Request] | Request | None] = queue.SimpleQueue()  # safe within __del__
        self._pending: set[Request] = set()
        self._lock = threading.RLock()  # a collection may call shutdown while it is held
        self._failure: EngineError | None = None
        self._ended = threading.Event()
        self._busy_since: float | None = None
        self._hung = False
        self._steps = 0
        self._times: deque[tuple[float, float]] = deque(maxlen=_TIMED_STEPS)
        self._threads = [
            threading.Thread(target=target, name=f"autodeploy-{name}", daemon=True)
            for name, target in (("engine", self._serve), ("watchdog", self._watch))
        ]
        for thread in self._threads:
            thread.start()

    def check_health(self) -> None:
        """Raise `EngineError` unless the engine can take requests."""
        if self._failure is not None:
            raise EngineError(str(self._failure)) from self._failure.__cause__
        if not self._threads[0].is_alive():
            raise EngineError("An engine cannot be used after a fork. Create the LLM in the process that uses it.")

    def submit(self, requests: list[Request]) -> None:
        with self._lock:
            self.check_health()
            if len(self._pending) + len(requests) > MAX_PENDING_REQUESTS:
                raise EngineError(f"At most {MAX_PENDING_REQUESTS:,} requests can be pending. Wait for some to finish.")
            self._inbox.put(requests)  # first: after a Ctrl-C here, none may be cancelled that was never scheduled
            self._pending.update(requests)

    def cancel(self, request: Request) -> None:
        self._inbox.put(request)

    def stats(self) -> Stats:
        scheduler, pool, times = self._scheduler, self._scheduler.tables.pool, self._times.copy() or [(0.0, 0.0)]
        step_ms, host_ms = (1000 * sum(column) / len(times) for column in zip(*times, strict=True))
        occupancy = (len(scheduler.sequences), scheduler.num_waiting, pool.capacity - pool.available)
        if self._failure is not None:  # the scheduler stays as it was when the engine ended
            occupancy = (0, 0, 0)
        tokens = (scheduler.prompt_tokens, scheduler.prefix_hit_tokens, self._delivery.generated_tokens)
        counts = (*occupancy, pool.capacity, *tokens, scheduler.preemptions, self._steps)
        return Stats(*counts, step_ms, host_ms, scheduler.sources.num_encoded, **self._tally.figures())

    @property
    def ended_cleanly(self) -> bool:
        """Whether it was shut down, with the device still usable."""
        return self._runner is None and self._failure is not None and self._failure.__cause__ is None

    def shutdown(self) -> None:
        self.fail("The engine has been shut down.", None)
        if not self._hung and threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(_JOIN_TIMEOUT_S)

    def fail(self, message: str, cause: BaseException | None) -> None:
        """End every request with an error. Any thread may call it."""
        with self._lock:
            if self._failure is None:
                self._failure = EngineError(message)
                self._failure.__cause__ = cause
            pending, self._pending = self._pending, set()
            for request in pending:
                if not request.done:
                    request.error = self._failure
        self._ended.set()
        self._inbox.put(None)
        wake(pending)

    def _watch(self) -> None:
        """Counts its own ticks, since a clock would blame the step for time that the process spent suspended."""
        timeout_s = self.limits.step_timeout_s
        tick_s, stuck_s, seen = min(timeout_s / 4, 1.0), 0.0, None
        while not self._ended.wait(tick_s):
            since = self._busy_since
            stuck_s, seen = stuck_s + tick_s if since is not None and since == seen else 0.0, since
            if stuck_s >= timeout_s:
                self._hung = True
                message = f"A step did not finish in {timeout_s:g} s. If that is expected, raise step_timeout_s."
                self.fail(message, TimeoutError(message))
        if not self._hung:
            self._threads[0].join(_JOIN_TIMEOUT_S)
        self._on_end(self.ended_cleanly)

    def _serve(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            if not (
                self._runner and keep_if_device_is_lost(self._runner.stream, self._runner, self._speculator, error)
            ):
                traceback.clear_frames(error.__traceback__)  # they hold the weights and the cache
            kind = "" if isinstance(error, EngineError) else f"{type(error).__name__}: "
            self.fail(f"The engine failed: {kind}{first_line(error)}", error)
        finally:
            self._runner = self._speculator = None

    def _loop(self) -> None:
        runner, delivery, speculator = self._runner, self._delivery, self._speculator
        assert runner is not None
        in_flight: Launched | None = None
        with runner.on_device():
            while True:
                self._read_inbox(may_sleep=in_flight is None)
                if self._failure is not None:
                    break
                self._busy_since = started = time.monotonic()
                # A drafter needs every token. A logits processor may keep state, so no step of its may be voided.
                pause = in_flight and (delivery.processed or (speculator and speculator.would_draft(in_flight.batch)))
                launched = None if pause else self._launch(runner, in_flight)
                if not self.limits.overlap or (speculator and speculator.is_verifying):
                    in_flight, launched = launched, None
                waited_s = self._collect(in_flight) if in_flight else 0.0
                self._announce()
                if in_flight:
                    elapsed_s = time.monotonic() - started
                    self._times.append((elapsed_s, elapsed_s - waited_s))
                in_flight = launched
            if in_flight:
                in_flight.wait()

    def _is_idle(self) -> bool:
        return not (self._scheduler.sequences or self._scheduler.num_waiting)

    def _read_inbox(self, may_sleep: bool) -> None:
        while self._failure is None and ((may_sleep and self._is_idle()) or not self._inbox.empty()):
            self._busy_since = None
            message = self._inbox.get()
            if isinstance(message, list):
                for request in message:
                    self._scheduler.add(request)
            elif message in self._pending:
                self._delivery.end(message)  # type: ignore[arg-type]
                self._announce()
            del message

    def _launch(self, runner: Runner, in_flight: Launched | None) -> Launched | None:
        batch = self._scheduler.schedule()
        if unread := self._scheduler.sources.take_unread():
            runner.encode(unread)
        if batch is None:
            return None
        if batch.admitted:
            seated = [(row, self._scheduler.sequences[row]) for row in batch.admitted]
            self._delivery.seat(seated)
            runner.sampler.seat(seated)
            if self._speculator:
                self._speculator.seat(seated)
        if self._speculator and in_flight is None:
            batch = self._speculator.extend(batch)
        self._steps += 1
        edited = self._delivery.cursors or self._delivery.processed
        return runner.launch(batch, functools.partial(self._edit, batch, in_flight) if edited else None)

    def _edit(self, batch: Batch, in_flight: Launched | None, logits: Tensor, first_line: int) -> None:
        """A grammar needs the previous step's token. By now the device has this step's body to run meanwhile."""
        if in_flight:
            self._collect(in_flight)
        self._delivery.process_logits(batch, logits, first_line)

    def _collect(self, launched: Launched) -> float:
        """Deliver the step, unless that has been done. Returns how long it was waited for."""
        if launched.waited_s is None:
            started = time.monotonic()
            tokens, scores = launched.wait()
            launched.waited_s = time.monotonic() - started
            if self._speculator and self._speculator.is_verifying:
                launched.waited_s += self._speculator.deliver(launched.batch, tokens, scores, self._delivery)
            else:
                self._delivery.deliver(launched.batch, tokens, scores)
        return launched.waited_s

    def _announce(self) -> None:
        if changed := self._delivery.changed:
            self._delivery.changed = set()
            with self._lock:
                self._pending.difference_update([request for request in changed if request.done])
            wake(changed)
