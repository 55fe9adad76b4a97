"""A run as JSON: trtllm-bench's sections, and whether the figures can be trusted."""

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, get_args

from autodeploy import __version__
from autodeploy.bench import metrics
from autodeploy.bench.limits import CARDS, limit_tok_s, model_sizes
from autodeploy.bench.load import DRAFT_COUNTERS, Record, Status
from autodeploy.bench.protocol import Facts, Setup
from autodeploy.bench.runs import Plan, Run
from autodeploy.runtime.outputs import acceptance_length

Report = dict[str, Any]
_MAX_CAUSES = 5
_BUSY = 0.6  # an engine in the same process needs the interpreter too


def build_report(plan: Plan, run: Run) -> Report:
    good, facts = [record for record in run.trace.records if record.status == "ok"], run.facts
    status, performance = _status(run), metrics.performance(good, facts.tp_size)
    limit = _limit_tok_s(plan, run, good) if status["valid"] else None
    hit_rate = metrics.prefix_hit_rate(good)
    performance |= {
        "prefix_hit_rate": 0.0 if hit_rate is None and facts.prefix_reuse is False else hit_rate,
        "device_limit_tok_s": limit,
        "share_of_device_limit": limit and performance["system_output_throughput_tok_s"] / limit,
    }
    load = {"streaming": run.setup.streaming, "eos_id": run.setup.eos_id, "warmup": plan.warmup, "seed": plan.seed}
    return {
        "valid": status.pop("valid"),
        "status": status | {"warnings": _warnings(run, good, performance["prefix_hit_rate"])},
        "engine": engine_section(run.backend, run.setup, facts),
        "world_info": _world_info(facts),
        "load": run.load._asdict() | load | {"generator_busy_share": run.trace.busy_share},
        "request_info": metrics.request_info(good),
        "performance": performance,
        **({"streaming_metrics": metrics.streaming_metrics(good)} if run.setup.streaming else {}),
        **({"decoding_stats": _decoding_stats(run)} if facts.speculation else {}),
        "dataset": _dataset(plan, run),
        "versions": versions(),
    }


def combine(reports: Sequence[Report]) -> Report:
    """One run has trtllm-bench's layout. Several are a list of that."""
    return reports[0] if len(reports) == 1 else {"valid": all(one["valid"] for one in reports), "runs": list(reports)}


def engine_section(backend: str, setup: Setup, facts: Facts) -> dict[str, Any]:
    names = ("version", "dtype", "kv_cache_dtype", "quantization", "device", "random_weights", "max_seq_len")
    known = {name: getattr(facts, name) for name in (*names, "prefix_reuse", "settings")}
    return {"model": setup.model, "model_path": setup.path, "backend": backend, **known}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "autodeploy": __version__}
    for name in ("torch", "transformers", "triton"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _status(run: Run) -> dict[str, Any]:
    ends = Counter(record.status for record in run.trace.records)
    ends["unfinished"] += len(run.requests) - len(run.trace.records)
    causes: dict[str, list[Record]] = {}
    for record in run.trace.records:
        if record.error:
            causes.setdefault(record.error, []).append(record)
    commonest = sorted(causes.items(), key=lambda item: -len(item[1]))[:_MAX_CAUSES]
    return {
        "valid": ends["ok"] == len(run.requests) and not (run.errors or run.interrupted),
        "partial": run.interrupted,
        "num_requests": len(run.requests),
        "num_failed": len(run.requests) - ends["ok"] - ends["unfinished"],
        "requests": {status: ends[status] for status in get_args(Status)},
        "errors": run.errors + [f"{len(same)} x {cause} First: task {same[0].task_id}." for cause, same in commonest],
    }


def _warnings(run: Run, good: Sequence[Record], hit_rate: float | None) -> list[str]:
    warnings = []
    if hit_rate:
        warnings.append(f"{hit_rate:.1%} of the prompt tokens came from a prefix cache.")
    if hit_rate is None and good:
        warnings.append("The backend reports no prefix hits, so prompts that it has seen before may flatter it.")
    if run.facts.speculation and run.facts.random_weights:
        warnings.append("The weights are random, so the drafts that are accepted say nothing about a real model.")
    if run.trace.busy_share > _BUSY:
        warnings.append(f"The load generator's thread was {run.trace.busy_share:.0%} busy, and may have set the pace.")
    if run.setup.streaming and (count := sum(one.deliveries == 1 < one.output_tokens for one in good)):
        warnings.append(f"{count} outputs came all at once, and are left out of the time per token.")
    return warnings


def _decoding_stats(run: Run) -> dict[str, Any]:
    counts = {name: run.trace.drafting.get(name) for name in DRAFT_COUNTERS}
    drafts, drafted, accepted = (count or 0 for count in counts.values())
    rate = accepted / drafted if drafted else None
    figures = {"acceptance_length": acceptance_length(drafts, accepted), "draft_acceptance_rate": rate}
    return {"mode": run.facts.speculation, **counts, **figures}


def _world_info(facts: Facts) -> dict[str, Any]:
    return {
        "tp_size": facts.tp_size,
        "pp_size": 1,
        "ep_size": facts.ep_size,
        "world_size": facts.tp_size,
        "max_batch_size": facts.max_batch_size,
        "max_num_tokens": facts.max_num_tokens,
        "scheduling_policy": facts.scheduling_policy,
        "kv_cache_percentage": facts.kv_cache_fraction and 100 * facts.kv_cache_fraction,
    }


def _dataset(plan: Plan, run: Run) -> dict[str, Any]:
    lengths, is_file = [request.lengths for request in run.requests], isinstance(plan.source, Path)
    return {
        "isl_stats": metrics.percentiles(prompt for prompt, _ in lengths),
        "osl_stats": metrics.percentiles(output for _, output in lengths),
        "seq_len_stats": metrics.percentiles(map(sum, lengths)),
        "num_requests": len(lengths),
        "dataset_path": str(plan.source) if is_file else None,
        "workload": None if is_file else plan.source,
    }


def _limit_tok_s(plan: Plan, run: Run, good: Sequence[Record]) -> float | None:
    """Known for 16-bit weights on one measured card, with one token a step, when requests never wait to arrive."""
    facts, card, sizes = run.facts, CARDS.get(run.facts.device or ""), model_sizes(plan.model.config)
    plain = facts.dtype in ("bfloat16", "float16") and facts.kv_cache_dtype == facts.dtype and not facts.quantization
    if not (card and sizes and plain) or facts.tp_size > 1 or run.load.request_rate or facts.speculation:
        return None
    lengths = [(record.input_tokens, record.output_tokens) for record in good]
    return limit_tok_s(sizes, lengths, card, concurrency=run.load.concurrency)
