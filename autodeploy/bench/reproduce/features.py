"""What each option of `SamplingParams` costs, for many requests and for one."""

from typing import Any

from autodeploy.bench.reference import WORKLOADS
from autodeploy.bench.reproduce.job import WARM_UP, Job, print_row, rate_tok_s

_WORKLOADS = ("short", "batch-1")
COLUMNS = ("Model", "Sampling", "Workload", "Tokens/s", "Of greedy")
VARIANTS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 0.8, top_p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "detokenised": {"detokenize": True},
    "all three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    "logprobs=5": {"logprobs": 5},
    "16 stop strings": {"detokenize": True, "stop": [f"\n<stop {index}>" for index in range(16)]},
    "n=8, temperature 0.8": {"n": 8, "temperature": 0.8},
}


def measure(job: Job) -> None:
    with job.start(text=True) as llm:
        greedy: dict[str, float] = {}
        for name, sampling in VARIANTS.items():
            rate_tok_s(llm, job.requests(WARM_UP, f"warm-up/{name}"), **sampling)
            for workload in job.workloads or _WORKLOADS:
                requests = job.requests(WORKLOADS[workload], f"{workload}/{name}")[:: sampling.get("n", 1)]
                rate = rate_tok_s(llm, requests, **sampling)
                print_row(job.name, name, workload, f"{rate:,.0f}", f"{rate / greedy.setdefault(workload, rate):.0%}")
