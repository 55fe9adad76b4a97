"""Times a fresh process from its start to its first token."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autodeploy.bench.backends import closing, load_backend
from autodeploy.bench.child import Outcome, run_in_child
from autodeploy.bench.protocol import Backend, Facts, Request, Setup
from autodeploy.errors import EngineError

KINDS = ("cold", "warm")
_CACHES = (
    "AUTODEPLOY_CACHE",
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
)
_REQUEST = Request(list(range(10, 26)), 1)
_TOKEN_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Start:
    total_s: float
    phases_s: dict[str, float]
    facts: Facts


def measure_starts(backend: str, setup: Setup) -> Iterator[tuple[str, Outcome]]:
    """A cold start, with empty compile and kernel caches, and then a warm one with what that left in them."""
    with tempfile.TemporaryDirectory(prefix="autodeploy-caches-") as folder:
        env = {name: str(Path(folder, name.lower())) for name in _CACHES}
        for kind in KINDS:
            outcome = run_in_child(_start, backend, setup, time.time(), env=env)
            yield kind, outcome
            if outcome.interrupted or not outcome.results:
                return


def _start(name: str, setup: Setup, launched: float) -> Iterator[Start]:
    kind = load_backend(name)
    imported = time.time()  # the one clock that two processes are sure to share
    with closing(kind(setup)) as backend:
        built = time.time()
        answered = asyncio.run(asyncio.wait_for(_first_token(backend), _TOKEN_TIMEOUT_S))
        own = backend.facts.startup_s
        rest = {"Other set-up" if own else "Build the engine": max(built - imported - sum(own.values()), 0)}
        phases = {"Start Python and import": imported - launched, **own, **rest, "First token": answered - built}
        yield Start(answered - launched, phases, backend.facts)


async def _first_token(backend: Backend) -> float:
    times = [time.time() async for chunk in backend.generate(_REQUEST) if chunk.num_tokens > 0]
    if not times:
        raise EngineError("The backend returned no token.")
    return times[0]
