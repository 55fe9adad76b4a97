"""Compares an engine with transformers, through the same paths that serve requests."""

import dataclasses
import math
import random
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import torch

from autodeploy.errors import OptionError
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource
from autodeploy.llm import LLM
from autodeploy.progress import Phases
from autodeploy.runtime.outputs import RequestOutput
from autodeploy.runtime.params import SamplingParams
from autodeploy.validation import integer

FLOAT32_TOLERANCE = 1e-3
NARROW_FACTOR = 1.5
_WORST_FACTOR = 3.0  # the mean of one sequence, or of one batch size, is noisier than the mean of all
_STEPS_PER_HALVING = 10
_TOP = 4
_TEXT = (
    "The river rose overnight, and by morning the lower field was a lake. Nobody in the village was surprised. "
    "A compiler reads a program, checks it, and writes another that does the same work in less time. "
    "To make the dough, mix 500 g of flour with 350 g of water, then leave it for two hours. "
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Q: Which planet is nearest to the Sun? A: Mercury, at about 58 million kilometres. "
)


class Comparison(NamedTuple):
    """Mean absolute differences from the float32 logprobs of transformers."""

    name: str
    error: float
    own_error: float | None
    """That of transformers itself, rounding as we do: the less of its eager and sdpa paths. None if nothing rounds."""
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


@dataclass(frozen=True)
class CheckResult:
    dtype: torch.dtype
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)


class _Case(NamedTuple):
    tokens: list[int]
    prompt_length: int
    wanted: torch.Tensor  # (positions, _TOP): the next token, then our likeliest
    ours: torch.Tensor
    encoder_input: torch.Tensor | None


def check(model: str | PathLike[str], *, sequences: int = 12, prompt_length: int = 400, **options: Any) -> CheckResult:
    """Generate with `LLM(model, **options)`, and score the same tokens with transformers.

    Prompts have up to `prompt_length` tokens. The batch halves every few steps, from `sequences` to one, and so meets
    each choice of kernels on the way.
    """
    if not isinstance(model, str | PathLike) or options.get("skip_loading_weights"):
        raise OptionError("check needs a checkpoint that transformers can load too: an id or a folder, with weights.")
    sequences, prompt_length = integer("sequences", sequences, 1, 4096), integer("prompt_length", prompt_length, 2)
    with LLM(model, **options) as llm:
        chosen, phases = llm.options, Phases(llm.options.verbose)
        with phases("Generate"):
            # Apart, because scoring a prompt takes small steps, and generating must meet the largest.
            prompts, params = _requests(llm, sequences, prompt_length)
            generated = llm.generate(prompts, params, use_tqdm=False)
            scored = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=_TOP), use_tqdm=False)
            cases = list(map(_case, prompts, generated, scored))

    from autodeploy.frontend.reference import reference_logprobs, rounds_inputs

    folder, kwargs = find_model(model, chosen.revision), dict(chosen.model_kwargs)
    source = ModelSource(folder, torch.float32, chosen.trust_remote_code, kwargs, quantization=chosen.quantization)
    in_fp8 = {"fp8_products": rounds_inputs(source), "fp8_cache": chosen.kv_cache_config.dtype == "fp8"}
    inputs = [(case.tokens, case.wanted, case.encoder_input) for case in cases]
    with phases("transformers in float32", len(cases)) as advance:
        (reference,) = reference_logprobs(source, chosen.device, ["eager"], inputs, advance)
    peers = []
    if chosen.dtype != torch.float32 or any(in_fp8.values()):
        with phases(f"transformers in {'FP8' if any(in_fp8.values()) else '16 bits'}", 2 * len(cases)) as advance:
            narrow = dataclasses.replace(source, dtype=chosen.dtype)
            peers = reference_logprobs(narrow, chosen.device, ["eager", "sdpa"], inputs, advance, **in_fp8)

    ours, *theirs = (_errors(cases, values, reference) for values in ([case.ours for case in cases], *peers))
    comparisons = []
    for name, error in ours.items():
        own = min((errors[name] for errors in theirs if math.isfinite(errors[name])), default=None)
        factor = _WORST_FACTOR if name.startswith("worst") else NARROW_FACTOR
        comparisons.append(Comparison(name, error, own, FLOAT32_TOLERANCE if own is None else factor * own))
    return CheckResult(chosen.dtype, comparisons)


def _requests(llm: LLM, count: int, longest: int) -> tuple[list[dict[str, Any]], list[SamplingParams]]:
    chance, limit = random.Random(0), llm.options.max_seq_len or longest
    vocab_size = min(llm.vocab_size, (llm.encoder and llm.encoder.vocab_size) or llm.vocab_size)
    pool = llm.tokenizer.encode(_TEXT) if llm.tokenizer else chance.choices(range(vocab_size), k=997)
    prompts, params = [], []

    def text(length: int) -> list[int]:
        start = chance.randrange(len(pool))
        return [pool[(start + offset) % len(pool)] for offset in range(length)]

    for index in range(count):
        share = (index + 1) / count
        length = max(1, min(round(longest**share) + 1, limit * 2 // 3))
        prompt: dict[str, Any] = {"prompt_token_ids": text(length)}
        if encoder := llm.encoder:
            prompt["prompt_token_ids"] = [*encoder.start_ids, *prompt["prompt_token_ids"]][:length]
            if encoder.features:
                noise = torch.rand(encoder.features, generator=torch.Generator().manual_seed(index))
                prompt["encoder_input"] = (2 * noise - 1).to(encoder.dtype)
            else:  # the longest goes with the shortest prompt
                prompt["encoder_input"] = torch.tensor(text(min(round(longest ** (1 - index / count)), encoder.length)))
        prompts.append(prompt)
        new = min(16 + round(_STEPS_PER_HALVING * math.log2(count / (count - index))), limit - length)
        params.append(SamplingParams(max_tokens=new, temperature=1.0, seed=index, ignore_eos=True, logprobs=_TOP))
    return prompts, params


def _case(prompt: dict[str, Any], result: RequestOutput, scored: RequestOutput) -> _Case:
    output = result.outputs[0]
    both = (*(scored.outputs[0].prompt_logprobs or ()), *(output.logprobs or ()))
    entries = [list(entry.items())[:_TOP] for entry in both if entry]
    wanted = torch.tensor([[token for token, _ in entry] for entry in entries])
    ours = torch.tensor([[value.logprob for _, value in entry] for entry in entries])
    tokens = (result.prompt_token_ids + output.token_ids)[:-1]
    return _Case(tokens, len(result.prompt_token_ids), wanted, ours, prompt.get("encoder_input"))


def _errors(cases: list[_Case], values: list[torch.Tensor], reference: list[torch.Tensor]) -> dict[str, float]:
    errors = [(got - want).abs().where(got != want, 0) for got, want in zip(values, reference, strict=True)]
    parts = [error.tensor_split([case.prompt_length]) for case, error in zip(cases, errors, strict=True)]
    prefill, decode = (float(torch.cat(part).mean()) for part in zip(*parts, strict=True))
    by_step = torch.nn.utils.rnn.pad_sequence([part[1].mean(1) for part in parts], batch_first=True).sum(0)
    running = (torch.tensor([len(part[1]) for part in parts])[:, None] > torch.arange(len(by_step))).sum(0)
    octaves = running.log2().ceil()
    by_size = [by_step[octaves == octave].sum() / running[octaves == octave].sum() for octave in octaves.unique()]
    return {
        "prefill": prefill,
        "decode": decode,
        "worst sequence": float(torch.stack([e.mean() for e in errors]).max()),
        "worst batch size": float(torch.stack(by_size).max()),
    }
