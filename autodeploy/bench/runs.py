"""Runs a plan on each backend in turn, in a process of its own."""

import asyncio
import random
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autodeploy.bench.backends import closing, load_backend
from autodeploy.bench.child import run_in_child
from autodeploy.bench.load import Driver, Load, Trace
from autodeploy.bench.model import Model
from autodeploy.bench.protocol import Facts, Request, Setup
from autodeploy.progress import progress_bar


@dataclass(frozen=True)
class Plan:
    """The same for every backend."""

    model: Model
    points: list[tuple[Load, list[Request]]]
    source: Path | str
    """A dataset, or a workload's name."""
    seed: int = 0
    warmup: int = 2
    timeout_s: float = 600.0
    keep_outputs: bool = False
    keep_samples: bool = False


@dataclass
class Run:
    """One backend under one load. With no trace, the load was never sent."""

    backend: str
    setup: Setup
    load: Load
    requests: list[Request] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)
    trace: Trace = field(default_factory=lambda: Trace([]))
    errors: list[str] = field(default_factory=list)
    """Those that belong to no measured request."""
    interrupted: bool = False


def run_plan(plan: Plan, setups: Mapping[str, Setup]) -> list[Run]:
    """A run for each backend and load, up to a Ctrl-C. A backend that fails does not stop the next."""
    runs: list[Run] = []
    for name, setup in setups.items():
        print(f"Benchmarking {name}", file=sys.stderr, flush=True)
        outcome = run_in_child(_measure, name, setup, plan)
        own: list[Run] = outcome.results
        for load, _ in plan.points[len(own) :]:
            if outcome.interrupted and any(run.interrupted for run in own):
                break
            errors = [] if outcome.interrupted else [outcome.error or "Not run, because the backend had stalled."]
            own.append(Run(name, setup, load, errors=errors, interrupted=outcome.interrupted))
        for run, (_, requests) in zip(own, plan.points, strict=False):
            run.requests = requests
        runs += own
        if outcome.interrupted:
            runs[-1].interrupted = True
            break
    return runs


def _measure(name: str, setup: Setup, plan: Plan) -> Iterator[Run]:
    with closing(load_backend(name)(setup)) as backend:
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGINT, stop.set)
        warm_up = _warm_up_requests(plan.points[0][1], plan.warmup)
        warmed = loop.run_until_complete(Driver(backend, plan.timeout_s, stop).run(warm_up, Load()))
        errors = list(dict.fromkeys(f"In the warm-up: {one.error}" for one in warmed.records if one.error))
        for load, requests in plan.points:
            with progress_bar(f"{name}, {describe_load(load)}", len(requests)) as advance:
                driver = Driver(backend, plan.timeout_s, stop, plan.keep_outputs, plan.keep_samples, advance)
                trace = loop.run_until_complete(driver.run(requests, load, plan.seed))
            yield Run(name, setup, load, facts=backend.facts, trace=trace, errors=errors, interrupted=stop.is_set())
            if stop.is_set():
                raise KeyboardInterrupt
            if trace.gave_up:
                return


def _warm_up_requests(requests: Sequence[Request], count: int) -> list[Request]:
    """Shaped like the first requests, with their ids shuffled so that they leave no prefix for them to find."""
    rng, shapes = random.Random(), (requests[index % len(requests)] for index in range(count))
    return [one._replace(input_ids=rng.sample(one.input_ids, len(one.input_ids))) for one in shapes]


def describe_load(load: Load) -> str:
    parts = [f"concurrency {load.concurrency}"] if load.concurrency else []
    parts += [f"{load.request_rate:g} requests/s"] if load.request_rate else []
    return ", ".join(parts) or "all at once"
