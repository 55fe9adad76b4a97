"""Requests of random token ids, for `prepare-dataset`."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from autodeploy.bench.protocol import Request
from autodeploy.errors import OptionError
from autodeploy.validation import integer, number

Lengths = Callable[[random.Random], int]
_MAX_LENGTH = 2**24


def normal(name: str, mean: int, stdev: float) -> Lengths:
    integer(f"--{name}-mean", mean, 1, _MAX_LENGTH)
    number(f"--{name}-stdev", stdev, 0, _MAX_LENGTH)
    return lambda rng: max(round(rng.gauss(mean, stdev)), 1)


def uniform(name: str, low: int, high: int) -> Lengths:
    integer(f"--{name}-max", high, integer(f"--{name}-min", low, 1), _MAX_LENGTH)
    return lambda rng: rng.randint(low, high)


def ordinary_ids(config: dict[str, Any]) -> list[int]:
    """The vocabulary, less the ids that begin, end or pad a sequence."""
    if not isinstance(config.get("vocab_size"), int):
        raise OptionError("The model's config.json gives no vocab_size, so token ids cannot be drawn.")
    named = [config.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")]
    special = {token for value in named for token in (value if isinstance(value, list) else [value])}
    return [token for token in range(config["vocab_size"]) if token not in special]


def synthesise(count: int, inputs: Lengths, outputs: Lengths, ids: list[int], seed: int) -> Iterator[Request]:
    """The lengths depend on the seed alone, so that they are the same for every model."""
    lengths, tokens = random.Random(seed), random.Random(f"ids/{seed}")
    return (Request(tokens.choices(ids, k=inputs(lengths)), outputs(lengths), index) for index in range(count))
