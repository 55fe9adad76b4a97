"""Process start to first token, with the tokenizer loaded and the checkpoint in the page cache."""

from pathlib import Path

from autodeploy.bench.checkpoint import write_checkpoint
from autodeploy.bench.protocol import Setup
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.bench.startup import measure_starts
from autodeploy.errors import EngineError

COLUMNS = ("Model", "Start", "autodeploy", "vLLM", "transformers", "Target", "Phases, s")
_PEERS_S = {("llama-3.1-8b", "cold"): (92, 18, 45), ("llama-3.1-8b", "warm"): (53, 18, 15)}


def measure(job: Job) -> None:
    folder = job.scratch / "checkpoint"
    write_checkpoint(job.model.folder or Path(job.model.path), folder)
    setup = Setup(job.name, str(folder), job.method | job.overrides, detokenize=True)
    for kind, outcome in measure_starts("autodeploy", setup):
        if outcome.error:
            raise EngineError(f"The {kind} start failed. {outcome.error}")
        for start in outcome.results:
            peers = [f"{seconds} s" for seconds in _PEERS_S.get((job.name, kind), ())] or ["-"] * 3
            phases = "; ".join(f"{name} {seconds:.1f}" for name, seconds in start.phases_s.items())
            print_row(job.name, kind, f"{start.total_s:.1f} s", *peers, phases)
