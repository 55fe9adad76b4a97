"""Output tokens per second on the reference workloads."""

import importlib.util
import statistics
import sys
from typing import Any

from autodeploy.bench.limits import H100, limit_tok_s, model_sizes
from autodeploy.bench.reference import WORKLOADS, Target, targets
from autodeploy.bench.reproduce.job import WARM_UP, Job, print_row, rate_tok_s

COLUMNS = ("Model", "Workload", "autodeploy", "vLLM", "Ratio", "H100 limit", "Of limit", "Target", "Met")
LONG_COLUMNS = (
    "Model",
    "`attn_backend`",
    "32,000 tokens, to the first",
    "Of limit",
    "`prompt-32k`",
    "Of limit",
    "`long-prompt`",
    "`batch-64`",
)
_QUANTISED_WORKLOADS = ["short", "batch-1", "batch-8", "batch-64"]


def measure(job: Job) -> None:
    known = _targets(job, "bf16")
    _measure(job, job.workloads or list(known) or [name for name in WORKLOADS if name != "prompt-32k"], known)


def measure_fp8(job: Job) -> None:
    options = {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}}
    _measure(job, job.workloads or _QUANTISED_WORKLOADS, _targets(job, "fp8"), width=1, **options)


def measure_four_bits(job: Job) -> None:
    options = {"model_kwargs": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}}
    _measure(job, job.workloads or _QUANTISED_WORKLOADS, {}, width=None, **options)


def _targets(job: Job, precision: str) -> dict[str, Target]:
    return {workload: target for (model, workload), target in targets(precision).items() if model == job.name}


def _measure(job: Job, names: list[str], known: dict[str, Target], width: int | None = 2, **options: Any) -> None:
    """`width` is the bytes in a weight and in a cache entry. Without it there is no limit to compare with."""
    runs = {
        name: [job.requests(WORKLOADS[name], f"{name}/{seed}") for seed in range(3 if "batch" in name else 1)]
        for name in dict.fromkeys(names)
    }
    longest = max(sum(request.lengths) for one in runs.values() for request in one[0])
    sizes = model_sizes(job.model.config)
    with job.start(max_seq_len=max(longest, job.method["max_seq_len"]), **options) as llm:
        rate_tok_s(llm, job.requests(WARM_UP, "warm-up"))
        for name, repeats in runs.items():
            before = llm.stats()
            rates = [rate_tok_s(llm, requests) for requests in repeats]
            ours, target = statistics.median(rates), known.get(name)
            lengths = [one.lengths for one in repeats[0]]
            limit = target.limit if target else width and sizes and limit_tok_s(sizes, lengths, H100, width)
            peer = (f"{target.vllm:,}", f"{ours / target.vllm:.2f}x") if target else ("-", "-")
            ceiling = (f"{limit:,.0f}", f"{ours / limit:.0%}") if limit else ("-", "-")
            goal = (f"{target.target:,}", "yes" if ours >= target.target else "no") if target else ("-", "-")
            print_row(job.name, name, f"{ours:,.0f}", *peer, *ceiling, *goal)
            _print_detail(rates, before, llm.stats())


def measure_long_prompt(job: Job) -> None:
    sizes, whole = model_sizes(job.model.config), WORKLOADS["prompt-32k"]
    has_flashinfer = importlib.util.find_spec("flashinfer") and not job.small
    for backend in ("triton", "triton+flashinfer", "flashinfer") if has_flashinfer else (None,):
        first, longest = job.requests(whole._replace(output_range=(1, 1)), "first"), job.requests(whole, "whole")
        with job.start(max_seq_len=sum(longest[0].lengths), max_batch_size=512, attn_backend=backend) as llm:
            rate_tok_s(llm, job.requests(WARM_UP, "warm-up"))
            cells = []
            for requests in (first, longest):
                ours, limit = rate_tok_s(llm, requests), sizes and limit_tok_s(sizes, [requests[0].lengths], H100)
                cells += [
                    f"{1 / ours:.2f} s" if requests is first else f"{ours:.1f}",
                    f"{ours / limit:.0%}" if limit else "-",
                ]
            others = (rate_tok_s(llm, job.requests(WORKLOADS[name], name)) for name in ("long-prompt", "batch-64"))
            print_row(job.name, llm.options.attn_backend, *cells, *(f"{rate:,.0f}" for rate in others))


def _print_detail(rates: list[float], before: Any, after: Any) -> None:
    counts = f"{after.steps - before.steps} steps, {after.preemptions - before.preemptions} preemptions"
    times = f"recent steps {after.step_ms:.2f} ms, host {after.host_ms:.2f} ms"
    print(f"  runs {[round(rate) for rate in rates]}; {counts}; {times}", file=sys.stderr, flush=True)
