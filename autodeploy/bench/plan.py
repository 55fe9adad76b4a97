"""From a command line to a plan. All that can be checked without an engine is checked here."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autodeploy.bench.backends import find_backend
from autodeploy.bench.dataset import read_lines, to_requests
from autodeploy.bench.load import Load
from autodeploy.bench.model import Model, open_model
from autodeploy.bench.options import options_for
from autodeploy.bench.protocol import Request, Setup
from autodeploy.bench.reference import WORKLOADS, workload
from autodeploy.bench.runs import Plan
from autodeploy.errors import OptionError
from autodeploy.validation import choice, flag, integer, number


@dataclass(frozen=True)
class Subject:
    """What is measured: a model on some backends."""

    name: str
    path: str | None = None
    backends: Sequence[str] = ("autodeploy",)
    options: dict[str, Any] = field(default_factory=dict)
    url: str | None = None
    api_key: str | None = None

    def __post_init__(self) -> None:
        if len({find_backend(name).name for name in self.backends}) < len(self.backends):
            raise OptionError(f"A backend is named twice in {', '.join(self.backends)}.")
        options_for("", self.options)
        if "openai" in self.backends:
            from autodeploy.bench.backends.openai import parse_url

            parse_url(self.url)
        elif self.url and all(find_backend(name).dist is None for name in self.backends):
            raise OptionError("--url is for a server. Add --backend openai.")

    def open(self, needs_config: bool = True) -> Model:
        """A server's name for its model need not exist on the Hub."""
        download = needs_config or set(self.backends) != {"openai"}
        model = open_model(self.name, self.path, self.options.get("revision"), download)
        overrides = self.options.get("model_kwargs")
        return dataclasses.replace(model, config=model.config | (overrides if isinstance(overrides, dict) else {}))

    def setups(self, model: Model, **fields: Any) -> dict[str, Setup]:
        integer("--eos_id", fields.get("eos_id", -1), -1, model.vocab_size and model.vocab_size - 1)
        setups = {}
        for name in (find_backend(name).name for name in self.backends):
            options = options_for(name, self.options)
            random_weights = flag("skip_loading_weights", options.pop("skip_loading_weights", model.is_reference))
            longest = fields.get("max_seq_len") or 0
            if integer("max_seq_len", options.get("max_seq_len", longest), 0) < longest:
                raise OptionError(
                    f"max_seq_len is {options['max_seq_len']}, but the longest request has {longest} tokens with its "
                    "output. Raise it, or leave it out."
                )
            fields |= {"random_weights": random_weights, "url": self.url, "api_key": self.api_key}
            setups[name] = Setup(model.name, model.path, options, **fields)
        return setups


def make_loads(concurrencies: Sequence[int], request_rates: Sequence[float]) -> list[Load]:
    """Every combination. A concurrency of -1, as in trtllm-bench, and a rate of inf mean no limit."""
    slots = [None if value == -1 else integer("--concurrency", value, 1) for value in concurrencies]
    rates = [
        None if value == float("inf") else number("--request_rate", value, 0, 1e9, above_low=True)
        for value in request_rates
    ]
    return list(dict.fromkeys(itertools.starmap(Load, itertools.product(slots or [None], rates or [None]))))


def make_plan(
    subject: Subject,
    loads: Sequence[Load],
    dataset: Path | None,
    workload_name: str | None,
    num_requests: int | None = None,
    seed: int | None = None,
    **settings: Any,
) -> Plan:
    """A workload has fresh token ids at each load and, without `seed`, in each run: a server's cache stays cold."""
    limit = integer("--num_requests", num_requests or 0, 0) or None
    seed = secrets.randbelow(2**31) if seed is None else seed
    if dataset is not None and workload_name is None:
        model, requests = _read_dataset(subject, dataset, limit)
        return Plan(model, [(load, requests) for load in loads], dataset, seed, **settings)
    if dataset is not None or workload_name is None:
        raise OptionError(f"Give either --dataset FILE or --workload NAME. The workloads: {', '.join(WORKLOADS)}.")
    name, model = choice("workload", workload_name, WORKLOADS), subject.open()
    points = [(load, workload(name, seed + i, model.vocab_size, limit)) for i, load in enumerate(loads)]
    return Plan(model, points, name, seed, **settings)


def _read_dataset(subject: Subject, path: Path, limit: int | None) -> tuple[Model, list[Request]]:
    lines = read_lines(path, limit)
    model = subject.open(needs_config=False)
    tokenizer = functools.cache(lambda: model.tokenizer(subject.options))
    return model, to_requests(lines, model.vocab_size, lambda text: tokenizer().encode(text, verbose=False))
