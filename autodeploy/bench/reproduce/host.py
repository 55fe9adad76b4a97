"""The host's time per decode step, with a full batch and with a long queue behind it."""

import random
import time
from typing import Any

import autodeploy
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import EngineError

COLUMNS = ("Model", "Running", "Waiting", "Host, ms", "Step, ms", "Target")
_STEADY_STEPS = 272  # more than `stats` averages over
_OUTPUT_TOKENS = 480
_TIMEOUT_S = 120.0


def measure(job: Job) -> None:
    running, queued = (8, 200) if job.small else (2000, 100_000)
    with job.start(max_batch_size=running) as llm:
        handles: list[Any] = []
        for waiting in (0, queued):
            stats = _steady_stats(llm, handles, running, waiting)
            times = (f"{stats.host_ms:.3f}", f"{stats.step_ms:.2f}")
            print_row(job.name, f"{stats.running:,}", f"{stats.waiting:,}", *times, "host under 1 ms")


def _steady_stats(llm: "autodeploy.LLM", handles: list[Any], running: int, waiting: int) -> Any:
    """Keep `handles` topped up, until the recent steps have all been decode steps of the same full batch."""
    rng, deadline = random.Random(waiting), time.monotonic() + _TIMEOUT_S
    params = autodeploy.SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True, detokenize=False)
    while time.monotonic() < deadline:
        handles[:] = [handle for handle in handles if not handle.finished]
        for _ in range(running + waiting - len(handles)):
            handles.append(llm.generate_async(rng.choices(range(llm.vocab_size), k=rng.randint(8, 24)), params))
        time.sleep(0.05)
        first = stats = llm.stats()
        while _occupancy(stats) == (running, waiting, first.prompt_tokens, first.preemptions):
            if stats.steps - first.steps >= _STEADY_STEPS:
                return stats
            time.sleep(0.05)
            llm.check_health()
            stats = llm.stats()
    raise EngineError(f"{running:,} sequences never ran together for {_STEADY_STEPS} steps: {llm.stats()}")


def _occupancy(stats: Any) -> tuple[int, ...]:
    return stats.running, stats.waiting, stats.prompt_tokens, stats.preemptions
