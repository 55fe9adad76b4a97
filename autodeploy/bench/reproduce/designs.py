"""Decode steps of recurrent and latent models, against the time to move what a step must read and write."""

import math
from typing import Any

import torch

from autodeploy import custom_ops as ops
from autodeploy.bench.limits import H100
from autodeploy.bench.reference import Shape
from autodeploy.bench.reproduce.job import Job, print_row, rate_tok_s
from autodeploy.compile.cache import compile_models
from autodeploy.frontend.info import ModelSource
from autodeploy.progress import Phases

COLUMNS = ("Model", "Batch", "Step", "Tokens/s", "Bandwidth limit", "Of limit")
_PROMPT, _FEW, _MANY = 512, 16, 272
_LOOKUPS = (torch.ops.aten.embedding.default, ops.paged_attention)  # they read a few rows of their tables


def measure(job: Job) -> None:
    """A step's time is the difference between a long and a short output, which leaves the prompts out."""
    with job.start(max_batch_size=64) as llm:
        source = ModelSource(job.model.folder, llm.options.dtype, False, {}, True)
        (model,) = compile_models(source, {}, Phases(False), llm.options.max_seq_len)

        def run(batch: int, count: int, seed: int) -> tuple[float, int]:
            requests = job.requests(Shape(batch, (_PROMPT, _PROMPT), (count, count)), f"{batch}/{count}/{seed}")
            steps = requests[0].output_tokens
            return len(requests) * steps / rate_tok_s(llm, requests, temperature=1.0), steps

        for batch in (1, 64):
            (short_s, few), (long_s, many) = (min(run(batch, n, seed) for seed in range(2)) for n in (_FEW, _MANY))
            step_s = (long_s - short_s) / (many - few)
            limit_s = _step_bytes(model, batch, _PROMPT + (few + many) / 2) / H100.bytes_per_s
            times = (f"{step_s * 1e3:.2f} ms", f"{batch / step_s:,.0f}", f"{limit_s * 1e3:.2f} ms")
            print_row(job.name, batch, *times, f"{limit_s / step_s:.0%}")


def _step_bytes(model: Any, batch: int, context: float) -> float:
    """The weights that a step touches, the cache that it reads, and the state that it reads and writes."""
    layout, total = model.cache_layout, 0.0
    for node in (*model.body.find_nodes(op="get_attr"), *model.head.find_nodes(op="get_attr")):
        spec = node.meta["spec"]
        total += max(_share(user, spec, batch) for user in node.users) * math.prod(spec.shape) * spec.dtype.itemsize
    return total + batch * (2 * layout.state_bytes + context * len(layout.windows) * layout.token_bytes)


def _share(user: Any, weight: Any, batch: int) -> float:
    if user.target is ops.moe:
        return 1 - (1 - user.args[1].meta["spec"].shape[1] / weight.shape[0]) ** batch
    return float(user.target not in _LOOKUPS)
