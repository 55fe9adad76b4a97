"""Many varied requests, a fifth of them cancelled at random: none may be lost, and nothing may leak."""

import gc
import random
import time
from collections import Counter, defaultdict, deque
from typing import Any

import psutil

import autodeploy
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import EngineError

_ENDS = ("finished", "cancelled", "failed", "lost")
COLUMNS = ("Model", "Requests", *map(str.title, _ENDS), "Host, MiB", "Device, MiB", "Pages free", "Time, s")
_ROUNDS = 5
_TIMEOUT_S = 60.0
_STYLES: list[dict[str, Any]] = [
    {"detokenize": False},
    {},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.0, "top_k": 40, "seed": 1},
    {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"temperature": 1.0, "n": 2},
    {"logprobs": 2},
    {"stop": ["zzzz"], "logit_bias": {5: 1.0}},
]


def measure(job: Job) -> None:
    """A row after each fifth of the requests. The first includes what the engine allocates on first use."""
    total, in_flight, longest = (200, 48, 48) if job.small else (100_000, 3000, 256)
    rng, ends = random.Random(0), Counter[str]()
    with job.start(text=True) as llm:
        started = time.perf_counter()
        for _ in range(_ROUNDS):
            ends += _round(llm, rng, total // _ROUNDS, in_flight, longest)
            stats, counts = llm.stats(), (f"{count:,}" for count in (ends.total(), *(ends[end] for end in _ENDS)))
            pages = f"{stats.num_pages - stats.pages_in_use:,} of {stats.num_pages:,}"
            print_row(job.name, *counts, *_memory_mib(llm), pages, f"{time.perf_counter() - started:.0f}")
            if ends["failed"] or ends["lost"] or stats.pages_in_use:
                raise EngineError("Requests failed or were lost, or pages were not freed.")


def _round(llm: "autodeploy.LLM", rng: random.Random, count: int, in_flight: int, longest: int) -> Counter[str]:
    vocabulary, ends = range(llm.vocab_size), Counter[str]()
    prefixes = [rng.choices(vocabulary, k=rng.randint(16, longest) * (index < 8)) for index in range(32)]
    pending: deque[tuple[Any, int]] = deque()
    doomed = defaultdict(list)  # by the index of the request whose submission cancels them
    for index in range(count):
        prompt = rng.choice(prefixes) + rng.choices(vocabulary, k=rng.randint(1, longest))
        params = autodeploy.SamplingParams(max_tokens=rng.randint(1, 63), ignore_eos=True, **rng.choice(_STYLES))
        handle = llm.generate_async(prompt, params, streaming=rng.random() < 0.25)
        pending.append((handle, params.max_tokens or 0))
        if rng.random() < 0.2:
            doomed[min(index + rng.randrange(in_flight // 2), count - 1)].append(handle)
        for victim in doomed.pop(index, ()):
            victim.abort()
        while len(pending) > (in_flight if index < count - 1 else 0):
            ends[_end(*pending.popleft())] += 1
            if ends["lost"]:
                return ends
    llm.check_health()
    return ends


def _end(handle: Any, max_tokens: int) -> str:
    try:
        outputs = handle.result(_TIMEOUT_S).outputs
    except TimeoutError:
        return "lost"
    except EngineError:
        return "failed"
    if handle.aborted():
        return "cancelled"
    whole = all(len(output.token_ids) == max_tokens or output.finish_reason == "stop" for output in outputs)
    return "finished" if whole else "failed"


def _memory_mib(llm: "autodeploy.LLM") -> tuple[str, str]:
    import torch

    gc.collect()
    device, host = llm.options.device, psutil.Process().memory_info().rss
    return f"{host >> 20:,}", f"{torch.cuda.memory_reserved(device) >> 20:,}" if device.type == "cuda" else "-"
