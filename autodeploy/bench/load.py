"""The load generator: sends requests to a backend, and records when their tokens arrive."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from autodeploy.bench.child import describe
from autodeploy.bench.protocol import Backend, Request

Status = Literal["ok", "error", "timeout", "wrong_length", "unfinished"]
_TICK_S = 0.1
_MAX_STALLS = 3
_CANCEL_TIMEOUT_S = 1.0


DRAFT_COUNTERS = ("drafts", "drafted_tokens", "accepted_tokens")


class Load(NamedTuple):
    concurrency: int | None = None
    request_rate: float | None = None
    """The mean of Poisson arrivals, per second. None: all are there from the start."""


@dataclass(slots=True, eq=False)
class Record:
    task_id: int | str
    input_tokens: int
    status: Status = "unfinished"
    error: str | None = None
    start_s: float = 0.0
    first_token_s: float | None = None
    finish_s: float = 0.0
    output_tokens: int = 0
    deliveries: int = 0
    """The chunks that held tokens."""
    cached_tokens: int | None = None
    token_ids: list[int] = field(default_factory=list)
    text: str = ""


@dataclass
class Trace:
    records: list[Record]
    busy_share: float = 0.0
    """Of one core, used by the event loop's thread: the generator and the backend's client code."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    gave_up: bool = False
    drafting: dict[str, int] = field(default_factory=dict)
    """What the run added to those of `DRAFT_COUNTERS` that the backend has."""


def arrivals_s(request_rate: float | None, seed: int) -> Iterator[float]:
    if request_rate is None:
        return itertools.repeat(0.0)
    rng = random.Random(seed)
    return itertools.accumulate((rng.expovariate(request_rate) for _ in itertools.count()), initial=0.0)


@dataclass
class Driver:
    """Runs one load. Times come from the event loop's clock.

    A queued request can wait long and be healthy, so `timeout_s` bounds silence: when no request has had a token or
    ended for that long, those in flight fail. After a few such silences in a row, the rest are not sent.
    """

    backend: Backend
    timeout_s: float
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    keep_outputs: bool = False
    keep_samples: bool = False
    advance: Callable[[int], None] = lambda count: None

    async def run(self, requests: Sequence[Request], load: Load, seed: int = 0) -> Trace:
        self._clock = asyncio.get_running_loop().time
        self._in_flight: dict[Record, asyncio.Timeout] = {}
        self._began_s = self._heard_s = self._clock()
        self._stalls = self._num_ended = self._num_tokens = 0
        self._generated, before = self._count_generated(), self._stats()
        trace, cpu_s = Trace([Record(one.task_id, len(one.input_ids)) for one in requests]), time.thread_time()
        queue = zip(requests, trace.records, arrivals_s(load.request_rate, seed), strict=False)
        slots = [asyncio.create_task(self._slot(queue)) for _ in requests[: load.concurrency]]
        finished = asyncio.gather(*slots, return_exceptions=True)
        while not (finished.done() or self.stop.is_set() or trace.gave_up):
            await asyncio.wait([finished], timeout=_TICK_S)
            self._expire_if_silent()
            trace.gave_up = self._stalls >= _MAX_STALLS
            if self.keep_samples:
                trace.samples.append(self._sample())
        trace.busy_share = (time.thread_time() - cpu_s) / max(self._clock() - self._began_s, _TICK_S)
        trace.drafting = {name: now - before[name] for name, now in self._stats().items() if name in DRAFT_COUNTERS}
        for slot in slots:
            slot.cancel()
        await asyncio.wait([finished], timeout=_CANCEL_TIMEOUT_S)
        return trace

    async def _slot(self, queue: Iterator[tuple[Request, Record, float]]) -> None:
        for request, record, arrival_s in queue:
            if (early_s := self._began_s + arrival_s - self._clock()) > 0:
                await asyncio.sleep(early_s)
            await self._send(request, record)
            await asyncio.sleep(0)  # a backend that fails at once would otherwise never let Ctrl-C in

    async def _send(self, request: Request, record: Record) -> None:
        record.start_s = self._clock()
        if not self._in_flight:
            self._heard_s = record.start_s
        try:
            async with asyncio.timeout(None) as self._in_flight[record]:
                stopped = await self._receive(request, record)
            whole = record.output_tokens == request.output_tokens
            early = stopped and 0 < record.output_tokens < request.output_tokens
            problem = f"Got {'too many' if record.output_tokens > request.output_tokens else 'too few'} tokens."
            self._end(record, *(("ok", None) if whole or early else ("wrong_length", problem)))
        except Exception as error:
            self._end(record, "error", describe(error))
        finally:
            del self._in_flight[record]

    async def _receive(self, request: Request, record: Record) -> bool:
        stopped = False
        async with aclosing(self.backend.generate(request)) as chunks:
            async for chunk in chunks:
                if chunk.num_tokens > 0:
                    self._heard_s, self._stalls = self._clock(), 0
                    record.deliveries += 1
                    if record.first_token_s is None:
                        record.first_token_s = self._heard_s
                record.output_tokens += chunk.num_tokens
                self._num_tokens += chunk.num_tokens
                stopped |= chunk.stopped
                if chunk.cached_tokens is not None:
                    record.cached_tokens = chunk.cached_tokens
                if self.keep_outputs:
                    record.token_ids += chunk.token_ids
                    record.text += chunk.text
                if record.output_tokens > 2 * request.output_tokens + 16:  # beyond correction: it may never end
                    break
        return stopped

    def _end(self, record: Record, status: Status, error: str | None) -> None:
        if record.status == "unfinished":
            record.status, record.error = status, error
            self._heard_s = record.finish_s = self._clock()
            self._num_ended += 1
            self.advance(1)

    def _expire_if_silent(self) -> None:
        if not self._in_flight or self._clock() - self._heard_s < self.timeout_s:
            return
        before, self._generated = self._generated, self._count_generated()
        self._heard_s, self._stalls = self._clock(), self._stalls + 1 if before == self._generated else 0
        if not self._stalls:  # the engine is working on requests that are not streamed
            return
        for record, deadline in self._in_flight.items():
            self._end(record, "timeout", f"Nothing arrived for {self.timeout_s:g} s. --timeout sets that limit.")
            if not deadline.expired():
                deadline.reschedule(0)

    def _count_generated(self) -> int | None:
        return self._stats().get("generated_tokens")

    def _stats(self) -> dict[str, Any]:
        return getattr(self.backend, "stats", dict)()

    def _sample(self) -> dict[str, Any]:
        own = {"in_flight": len(self._in_flight), "ended": self._num_ended, "output_tokens": self._num_tokens}
        return {"time_s": round(self._clock() - self._began_s, 4), **own, **self._stats()}
