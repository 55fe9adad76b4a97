"""What FP8 does to a real model's perplexity."""

import hashlib
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import autodeploy
from autodeploy.bench.reproduce.job import Job, print_row

COLUMNS = ("Model", "Text", "Tokens", "In FP8", "Perplexity", "Change", "Device")
_SETTINGS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "weights and activations": {"quantization": "fp8"},
    "weights, activations and cache": {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}},
}
_OPENINGS = ("The history of", "Once upon a time,", "In this tutorial,", "Scientists have found", "Dear", "To cook")


def measure(job: Job) -> None:
    """Each text is scored in separate passages. The change comes with its standard error over those."""
    from autodeploy.bench.backends.device import device_name, dtype_name

    count, length = (2, 16) if job.small else (24, 448)
    texts: dict[str, list[list[int]]] = {}
    plain: dict[str, list[float]] = {}
    for name, settings in _SETTINGS.items():
        with autodeploy.LLM(
            job.model.path, **{"max_seq_len": 512, "max_batch_size": count} | settings | job.overrides
        ) as llm:
            texts = texts or {"its own samples": _samples(llm, count, length)} | _reference_manual(llm, count, length)
            device = f"{device_name(llm.options.device)}; {dtype_name(llm.options.dtype)}"
            for title, passages in texts.items():
                losses = _losses(llm, passages)
                changes = [a - b for a, b in zip(losses, plain.setdefault(title, losses), strict=True)]
                change = f"{math.expm1(statistics.mean(changes)):+.2%} ± {statistics.stdev(changes) / count**0.5:.2%}"
                figures = (f"{math.exp(statistics.mean(losses)):.3f}", change if settings else "")
                print_row(job.name, title, f"{count * (length - 1):,}", name, *figures, device)


def _samples(llm: "autodeploy.LLM", count: int, length: int) -> list[list[int]]:
    """From the unquantised model's own distribution, so the change in loss estimates the KL divergence."""
    prompts = [llm.tokenizer.encode(_OPENINGS[index % len(_OPENINGS)]) for index in range(count)]
    params = [
        autodeploy.SamplingParams(max_tokens=length - len(prompt), temperature=1.0, seed=seed, ignore_eos=True)
        for seed, prompt in enumerate(prompts)
    ]
    return [x.prompt_token_ids + x.outputs[0].token_ids for x in llm.generate(prompts, params, use_tqdm=False)]


def _reference_manual(llm: "autodeploy.LLM", count: int, length: int) -> dict[str, list[list[int]]]:
    """Evenly spaced passages of the text that Python's `help` shows. Its digest tells versions apart."""
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = llm.tokenizer.encode(text, verbose=False)
    starts = range(0, len(tokens) - length, len(tokens) // count)[:count]
    title = f"Python's language reference ({hashlib.sha256(text.encode()).hexdigest()[:8]})"
    return {title: [tokens[start : start + length] for start in starts]}


def _losses(llm: "autodeploy.LLM", passages: list[list[int]]) -> list[float]:
    results = llm.generate(passages, autodeploy.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = (zip(x.prompt_token_ids[1:], x.outputs[0].prompt_logprobs[1:], strict=True) for x in results)
    return [-statistics.mean(entry[token].logprob for token, entry in passage) for passage in scored]
