"""The reference models and workloads, and the figures that were measured on exactly these."""

import csv
import random
from pathlib import Path
from typing import NamedTuple

from autodeploy.bench.protocol import Request

_HERE = Path(__file__).parent
TUNED = ("llama-3.1-8b", "llama-3.2-1b", "qwen3-0.6b", "qwen3-30b-a3b")
OTHERS = ("gemma-2-2b", "qwen2.5-7b", "olmoe-1b-7b")
DESIGNS = ("qwen3.5-9b-16", "deepseek-v2-lite-12")
"""At full width, with that many layers."""
MODELS = {name: _HERE / "models" / name for name in (*TUNED, *OTHERS, *DESIGNS)}
"""Each folder holds a config and no weights."""
_IDS = range(1000, 100_000)


class Shape(NamedTuple):
    num_requests: int
    input_range: tuple[int, int]
    output_range: tuple[int, int]
    """Both ranges are inclusive."""


WORKLOADS = {
    "short": Shape(3000, (128, 128), (128, 128)),
    "long-prompt": Shape(256, (2048, 2048), (128, 128)),
    "mixed": Shape(256, (100, 1024), (100, 1024)),
    "batch-1": Shape(1, (128, 128), (256, 256)),
    "batch-8": Shape(8, (128, 128), (256, 256)),
    "batch-64": Shape(64, (128, 128), (256, 256)),
    "prompt-32k": Shape(1, (32_000, 32_000), (128, 128)),
}


class Target(NamedTuple):
    """Output tokens per second on one H100 80GB HBM3. vLLM is version 0.26.0."""

    vllm: int
    limit: int
    target: int


def draw(shape: Shape, seed: str, vocab_size: int | None = None) -> list[Request]:
    """Lengths are fixed by the shape: `seed` changes only the token ids."""
    lengths, ids = random.Random(0), random.Random(seed)
    vocabulary = _IDS if (vocab_size or _IDS.stop) >= _IDS.stop else range((vocab_size or 0) // 100, vocab_size or 0)
    return [
        Request(ids.choices(vocabulary, k=lengths.randint(*shape.input_range)), lengths.randint(*shape.output_range), i)
        for i in range(shape.num_requests)
    ]


def workload(name: str, seed: int = 0, vocab_size: int | None = None, count: int | None = None) -> list[Request]:
    shape = WORKLOADS[name]
    return draw(shape._replace(num_requests=count or shape.num_requests), f"{name}/{seed}", vocab_size)


def targets(precision: str = "bf16") -> dict[tuple[str, str], Target]:
    """By model and workload."""
    with (_HERE / "targets.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["precision"] == precision]
    return {(row["model"], row["workload"]): Target(*(int(row[key]) for key in Target._fields)) for row in rows}
