"""On the CPU, against transformers' `generate` in the same process and dtype."""

import statistics
import time
from typing import Any

import autodeploy
from autodeploy.bench.protocol import Request
from autodeploy.bench.reference import Shape
from autodeploy.bench.reproduce.job import Job, print_row, rate_tok_s

COLUMNS = ("Model", "Requests", "autodeploy", "transformers", "Ratio", "Target", "Device")
_WARM_UP = Shape(2, (32, 64), (8, 8))
_CASES = {
    "1: 64 in, 64 out": (Shape(1, (64, 64), (64, 64)), "1.3x"),
    "32: 16 to 128 in, 16 to 128 out": (Shape(32, (16, 128), (16, 128)), "2x"),
}


def measure(job: Job) -> None:
    """The median of three runs, taken in turns. transformers gets the requests as one padded batch."""
    from transformers import AutoModelForCausalLM

    from autodeploy.bench.backends.device import device_name, dtype_name

    options = {"device": "cpu", "skip_tokenizer_init": True} | job.overrides
    with autodeploy.LLM(job.model.path, **options) as llm:
        peer = AutoModelForCausalLM.from_pretrained(job.model.path, dtype=llm.options.dtype)
        device = f"{device_name(llm.options.device)}; {dtype_name(llm.options.dtype)}"

        def both(requests: list[Request]) -> tuple[float, float]:
            return rate_tok_s(llm, requests), _peer_rate_tok_s(peer, requests)

        both(job.requests(_WARM_UP, "warm-up"))
        for name, (shape, target) in _CASES.items():
            runs = [both(job.requests(shape, f"{name}/{seed}")) for seed in range(3)]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            print_row(job.name, name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x", target, device)


def _peer_rate_tok_s(model: Any, requests: list[Request]) -> float:
    from autodeploy.bench.backends.padded import generate_padded

    started = time.perf_counter()
    outputs = generate_padded(model, requests)
    return sum(map(len, outputs)) / (time.perf_counter() - started)
