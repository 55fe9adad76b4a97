"""Speculative decoding: what lookup gains on real text, and what steps with drafts cost."""

import dataclasses
import random
import statistics
import time
from typing import Any, NamedTuple

import autodeploy
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import EngineError
from autodeploy.runtime.outputs import acceptance_length

LOOKUP_COLUMNS = (
    *("Model", "Output", "Plain", "NGram", "Ratio"),
    *("Accepted of drafted", "Acceptance length", "Target", "Device"),
)
COST_COLUMNS = (
    *("Model", "Drafter", "Batch", "Context", "Plain step, ms"),
    *("With drafts, ms", "Its tokens", "In plain steps", "Rate if none is accepted"),
)
REAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
EDIT = (
    "The lighthouse at Port Marren was built in 1874, after two cargo ships ran aground on the same reef within a "
    "month. Its tower is made of granite from a quarry nine miles inland, and it stands forty metres above the sea. "
    "The first keeper, Thomas Avery, lived there with his family for thirty years and wrote down the weather twice a "
    "day. The lamp burned oil until 1931, when a cable was laid from the village. Today the light runs by itself, and "
    "the keeper's house is a small museum that opens on weekends from May to September.\n\n"
    "Rewrite the text above word for word, but change the year 1874 to 1875."
)
_STORY = "Write a short story about a fox who learns to sail."
_NOISE = range(1000, 1032)  # so few that pairs of them recur, though what follows a pair cannot be told
_FREELY: dict[str, Any] = {"temperature": 1.0, "ignore_eos": True, "detokenize": False}
_DRAFT_MODEL = "llama-3.2-1b"


class _Timed(NamedTuple):
    seconds: float
    outputs: list[list[int]]
    counts: dict[str, Any]


def _timed(llm: "autodeploy.LLM", prompts: list[Any], params: Any) -> _Timed:
    before, started = llm.stats(), time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds, after = time.perf_counter() - started, llm.stats()
    counts = {name: after[name] - before[name] for name in ("steps", "drafts", "drafted_tokens", "accepted_tokens")}
    return _Timed(seconds, [result.outputs[0].token_ids for result in results], counts)


def _drawing_from(tokens: range, count: int) -> "autodeploy.SamplingParams":
    """Any of `tokens`, all but evenly."""
    sampling = {"temperature": 20.0, "seed": 0, "logit_bias": dict.fromkeys(tokens, 1000.0)}
    return autodeploy.SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **sampling)  # type: ignore[arg-type]


def measure_lookup(job: Job) -> None:
    """Whole `generate` calls, prompt included, in turns. The ratio is the median of five."""
    from autodeploy.bench.backends.device import device_name, dtype_name

    options = {"device": "cpu", "max_seq_len": 512, "kv_cache_config": {"enable_block_reuse": False}} | job.overrides
    count, repeats = (8, 1) if job.small else (160, 5)
    with (
        autodeploy.LLM(job.model.path, **options | {"speculative_config": None}) as plain,
        autodeploy.LLM(job.model.path, **{"speculative_config": {"decoding_type": "NGram"}} | options) as llm,
    ):
        edit, story = (llm.chat_prompt([{"role": "user", "content": text}]) for text in (EDIT, _STORY))
        greedy = autodeploy.SamplingParams(max_tokens=count)
        cases = [
            ("An edited copy", edit, greedy, "1.5x"),
            ("A story", story, greedy, "0.95x"),
            ("Noise", random.Random(0).choices(_NOISE, k=128), _drawing_from(_NOISE, count), "0.95x"),
        ]
        device = f"{device_name(llm.options.device)}; {dtype_name(llm.options.dtype)}"
        for engine in (plain, llm):
            _timed(engine, [story], _drawing_from(_NOISE, 8))
        for name, prompt, params, target in cases:
            pairs = [[_timed(engine, [prompt], params) for engine in (plain, llm)] for _ in range(repeats)]
            theirs, ours = pairs[0]
            if ours.outputs != theirs.outputs and device.endswith("float32"):
                raise EngineError(f"{name}: the output with drafts is not the one without.")
            rates = (
                statistics.median(len(x.outputs[0]) / x.seconds for x in runs) for runs in zip(*pairs, strict=True)
            )
            ratio = statistics.median(without.seconds / drafted.seconds for without, drafted in pairs)
            _, drafts, drafted, accepted = ours.counts.values()
            acceptance = (f"{accepted} of {drafted}", f"{acceptance_length(drafts, accepted) or 1:.2f}")
            print_row(job.name, name, *(f"{rate:.1f}" for rate in rates), f"{ratio:.2f}x", *acceptance, target, device)


def measure_costs(job: Job) -> None:
    """Random weights have no acceptance worth reporting, so a bias forces it. Without one, nothing is accepted."""
    (job.scratch / "draft").mkdir()
    draft = dataclasses.replace(job, name=_DRAFT_MODEL, scratch=job.scratch / "draft").model
    drafters: dict[str, Any] = {"NGram": {"decoding_type": "NGram"}}
    if draft.vocab_size == job.model.vocab_size and job.name != _DRAFT_MODEL:
        drafters[_DRAFT_MODEL] = {"decoding_type": "DraftTarget", "speculative_model": draft.path}
    plain = _decode(job, None)
    for name, config in drafters.items():
        for (batch, context), (accepted, rejected) in _decode(job, config).items():
            base, noise = plain[batch, context]
            plain_ms, step_ms = (1000 * x.seconds / x.counts["steps"] for x in (base, accepted))
            tokens = base.counts["steps"] / accepted.counts["steps"]
            steps = (f"{plain_ms:.2f}", f"{step_ms:.2f}", f"{tokens:.1f}", f"{step_ms / plain_ms:.2f}")
            print_row(job.name, name, batch, f"{context:,}", *steps, f"{noise.seconds / rejected.seconds:.0%}")


def _decode(job: Job, config: Any) -> dict[tuple[int, int], tuple[_Timed, _Timed]]:
    """By batch size and context. The prompts are in the cache, the draft model's too."""
    loads, count = ([(1, 64), (4, 128)], 32) if job.small else ([(1, 512), (1, 8192), (8, 512), (8, 4096)], 256)
    rng, times = random.Random(0), {}
    with job.start(max_batch_size=32, max_seq_len=max(x for _, x in loads) + count, speculative_config=config) as llm:
        for batch, context in loads:
            prompts = [rng.choices(range(_NOISE.start), k=context - 31) + [_NOISE.start] * 31 for _ in range(batch)]
            same, free = _drawing_from(_NOISE[:1], count), autodeploy.SamplingParams(max_tokens=count, **_FREELY)
            for params in (same, free):
                _timed(llm, prompts, dataclasses.replace(params, max_tokens=32))
            times[batch, context] = _timed(llm, prompts, same), _timed(llm, prompts, free)
    return times
