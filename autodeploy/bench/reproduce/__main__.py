"""Reproduces the figures in docs/performance.md, as Markdown on stdout, a row at a time.

    python -m autodeploy.bench.reproduce                               the throughput table
    python -m autodeploy.bench.reproduce -m qwen3-0.6b -w short,mixed  some of its rows
    python -m autodeploy.bench.reproduce startup host                  other sections; `all` is every one
    python -m autodeploy.bench.reproduce all --small                   a rehearsal on a CPU, with shrunken models

    rates     output tokens/s through `LLM.generate`, beside vLLM, the card's limit and the target
    others    the same for three shapes that have no figure from vLLM
    fp8       the same with FP8 weights, activations and cache (llama-3.1-8b)
    int4      the same with 4-bit weights in groups of 128 (llama-3.1-8b)
    long      a 32,000-token prompt, and shorter ones, with each attn_backend that is installed (llama-3.1-8b)
    designs   decode steps of a recurrent hybrid and of latent attention, beside the bandwidth limit
    startup   process start to first token, cold and warm, on a checkpoint that it writes (llama-3.1-8b: 16 GB)
    host      the host's time per decode step at 2,000 running, with and without 100,000 waiting (llama-3.2-1b)
    sampling  `short` and `batch-1` with each option of sampling, against greedy (qwen3-0.6b)
    serving   streams through `autodeploy serve` against in process, and with a JSON schema (llama-3.1-8b, qwen3-0.6b)
    soak      100,000 varied requests, a fifth of them cancelled (qwen3-0.6b)
    quality   the perplexity with FP8 weights, activations and cache (SmolLM2-360M-Instruct, from the Hub)
    speech    audio seconds per second through `LLM.transcribe`, and the memory of long audio (whisper-large-v3-turbo)
    cpu       against transformers' `generate` on the CPU (SmolLM2-135M-Instruct, from the Hub)
    lookup    n-gram speculation against none, on the CPU (SmolLM2-135M-Instruct and 360M-Instruct, from the Hub)
    drafts    what a step with drafts costs, with lookup and with llama-3.2-1b as the draft model (llama-3.1-8b)

`--model` replaces a section's models. It takes a reference name, a Hub id or any folder with a config.json; only `cpu`,
`lookup` and `quality` read real weights. `--set max_num_tokens=16384` sets an
option of `LLM`, for experiments: that departs from the method, and the output says so.

Each engine has its own process. When one fails the others still run, and the exit status is 1.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
import yaml

from autodeploy.bench.child import run_in_child
from autodeploy.bench.reference import DESIGNS, OTHERS, TUNED, WORKLOADS
from autodeploy.bench.reproduce import (
    cpu,
    designs,
    features,
    host,
    perplexity,
    rates,
    serving,
    soak,
    speculation,
    speech,
    starts,
)
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import AutoDeployError
from autodeploy.validation import choice


class Section(NamedTuple):
    measure: Callable[[Job], None]
    columns: tuple[str, ...]
    models: tuple[str, ...]


SECTIONS = {
    "rates": Section(rates.measure, rates.COLUMNS, TUNED),
    "others": Section(rates.measure, rates.COLUMNS, OTHERS),
    "fp8": Section(rates.measure_fp8, rates.COLUMNS, ("llama-3.1-8b",)),
    "int4": Section(rates.measure_four_bits, rates.COLUMNS, ("llama-3.1-8b",)),
    "long": Section(rates.measure_long_prompt, rates.LONG_COLUMNS, ("llama-3.1-8b",)),
    "designs": Section(designs.measure, designs.COLUMNS, DESIGNS),
    "startup": Section(starts.measure, starts.COLUMNS, ("llama-3.1-8b",)),
    "host": Section(host.measure, host.COLUMNS, ("llama-3.2-1b",)),
    "sampling": Section(features.measure, features.COLUMNS, ("qwen3-0.6b",)),
    "serving": Section(serving.measure, serving.COLUMNS, serving.MODELS),
    "soak": Section(soak.measure, soak.COLUMNS, ("qwen3-0.6b",)),
    "quality": Section(perplexity.measure, perplexity.COLUMNS, ("HuggingFaceTB/SmolLM2-360M-Instruct",)),
    "speech": Section(speech.measure, speech.COLUMNS, speech.MODELS),
    "cpu": Section(cpu.measure, cpu.COLUMNS, ("HuggingFaceTB/SmolLM2-135M-Instruct",)),
    "lookup": Section(speculation.measure_lookup, speculation.LOOKUP_COLUMNS, speculation.REAL_MODELS),
    "drafts": Section(speculation.measure_costs, speculation.COST_COLUMNS, ("llama-3.1-8b",)),
}


def reproduce(
    sections: Annotated[list[str] | None, typer.Argument(help=f"{', '.join(SECTIONS)} or all. Default: rates.")] = None,
    *,
    model: Annotated[list[str] | None, typer.Option("--model", "-m", help="Repeat it, or use commas.")] = None,
    workload: Annotated[list[str] | None, typer.Option("--workload", "-w", help=", ".join(WORKLOADS))] = None,
    small: Annotated[
        bool, typer.Option("--small", help="Shrink the models and loads. The figures mean nothing.")
    ] = False,
    settings: Annotated[list[str] | None, typer.Option("--set", help="An option of LLM, as NAME=VALUE.")] = None,
) -> None:
    """Reproduce the figures in docs/performance.md."""
    names = [choice("section", name, [*SECTIONS, "all"]) for name in _split(sections) or ["rates"]]
    workloads = [choice("workload", name, WORKLOADS) for name in _split(workload)]
    options = {name: yaml.safe_load(value) for name, _, value in (item.partition("=") for item in settings or ())}
    if small or options:
        print(f"Not the reference method: {options | ({'small': True} if small else {})}")
    failed = False
    for name in SECTIONS if "all" in names else names:
        section = SECTIONS[name]
        print()
        print_row(*section.columns)
        print_row(*["---"] * len(section.columns))
        for one in _split(model) or section.models:
            with tempfile.TemporaryDirectory(prefix="autodeploy-reproduce-") as scratch:
                outcome = run_in_child(section.measure, Job(one, workloads, small, options, Path(scratch)))
            if outcome.interrupted:
                raise typer.Exit(130)
            if outcome.error:
                print_row(one, f"FAILED: {outcome.error}")
                failed = True
    raise typer.Exit(int(failed))


def _split(values: list[str] | None) -> list[str]:
    return [item for value in values or () for item in value.split(",") if item]


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(reproduce)
    try:
        app()
    except AutoDeployError as error:
        sys.exit(f"Error: {error}")
