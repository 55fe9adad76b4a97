"""Compares the start-up of several backends on one checkpoint."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from autodeploy.bench.checkpoint import write_checkpoint
from autodeploy.bench.model import Model
from autodeploy.bench.plan import Subject
from autodeploy.bench.protocol import Facts, Setup
from autodeploy.bench.report import Report, engine_section, versions
from autodeploy.bench.startup import KINDS, measure_starts
from autodeploy.bench.tables import describe_engine, lookup, new_table, ratio, ratio_headers, show

_BLOCK_BYTES = 2**24


def compare_starts(subject: Subject) -> list[Report]:
    from autodeploy.frontend.tokenizer import has_tokenizer

    model, reports = subject.open(), []
    with _local_files(model, subject) as folder:
        text = has_tokenizer(folder) and not subject.options.get("skip_tokenizer_init")
        setups = subject.setups(Model(model.name, str(folder), folder), detokenize=text)
        for name, setup in setups.items():
            reports.append(_measure(name, setup, model.is_reference))
            if reports[-1]["status"]["partial"]:
                break
    return reports


@contextmanager
def _local_files(model: Model, subject: Subject) -> Iterator[Path]:
    """Downloaded or written first, and read once, so that no backend pays for the network or a cold disk."""
    from autodeploy.frontend.hub import find_model

    weights = not subject.options.get("skip_loading_weights")
    with tempfile.TemporaryDirectory(prefix="autodeploy-checkpoint-") as scratch:
        folder = find_model(model.path, subject.options.get("revision"), weights=weights)
        if weights and model.is_reference:
            print(f"Writing a random checkpoint of {model.name} in {scratch}", file=sys.stderr, flush=True)
            write_checkpoint(folder, Path(scratch))
            folder = Path(scratch)
        for path in (list(folder.glob("*.safetensors")) or folder.glob("*.bin")) if weights else ():
            with path.open("rb", buffering=0) as file:
                while file.read(_BLOCK_BYTES):
                    pass
        yield folder


def _measure(name: str, setup: Setup, is_random: bool) -> Report:
    facts, starts, errors, partial = Facts(), {}, [], False
    for kind, outcome in measure_starts(name, setup):
        errors += [f"The {kind} start failed. {outcome.error}"] if outcome.error else []
        partial = outcome.interrupted
        for start in outcome.results:
            facts = dataclasses.replace(start.facts, random_weights=is_random or start.facts.random_weights)
            starts[kind] = {"total_s": start.total_s, "phases_s": start.phases_s}
    return {
        "valid": len(starts) == len(KINDS) and not (errors or partial),
        "status": {"partial": partial, "errors": errors},
        "engine": engine_section(name, setup, facts),
        "world_info": {"max_batch_size": facts.max_batch_size, "max_num_tokens": facts.max_num_tokens},
        "startup": starts,
        "versions": versions(),
    }


def print_starts(reports: Sequence[Report]) -> None:
    print(f"\n{reports[0]['engine']['model']}: seconds from process start to first token")
    for report in reports:
        print(describe_engine(report))
    table = new_table("", *KINDS)
    for report in reports:
        phases = [lookup(report, f"startup.{kind}.phases_s") or {} for kind in KINDS]
        totals = (_seconds(lookup(report, f"startup.{kind}.total_s")) for kind in KINDS)
        table.add_row(report["engine"]["backend"], *totals, style="bold")
        for phase in _in_order(phases):
            table.add_row(f"  {phase}", *(_seconds(own.get(phase)) for own in phases))
    for header, other in zip(ratio_headers(reports), reports[1:], strict=True):
        table.add_row(header, *(ratio(reports[0], other, f"startup.{kind}.total_s", -1) for kind in KINDS))
    show(table)
    for report in (report for report in reports if not report["valid"]):
        verdict = "PARTIAL" if report["status"]["partial"] else "INVALID"
        print(f"{verdict} ({report['engine']['backend']}): {' '.join(report['status']['errors']) or 'interrupted.'}")


def _in_order(phases: Sequence[dict[str, float]]) -> list[str]:
    """A phase that only a later start has goes after the one that it followed there."""
    names: list[str] = []
    for own in phases:
        place = 0
        for name in own:
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    return names


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
