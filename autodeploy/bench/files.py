"""The files that a benchmark writes."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autodeploy.bench.model import Model
from autodeploy.bench.runs import Run
from autodeploy.errors import ModelLoadError, OptionError


def require_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Before the run, so that a mistyped path does not cost its results."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OptionError(f"Cannot write {path}: it is a folder, or read-only. Give another file.")
        if path.resolve() in taken:
            raise OptionError(f"{path} is given twice, and would be overwritten. Give another file.")
        taken.add(path.resolve())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from None


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with writing(path), path.open("w", encoding="utf-8") as file:
        file.writelines(lines)


def write_json(path: Path, content: Any) -> None:
    write_lines(path, [json.dumps(content, indent=2, default=str), "\n"])


def write_samples(path: Path, runs: Sequence[Run]) -> None:
    samples = (_label(run) | sample for run in runs for sample in run.trace.samples)
    write_lines(path, (json.dumps(sample, default=str) + "\n" for sample in samples))


def write_outputs(path: Path, runs: Sequence[Run], model: Model, options: dict[str, Any]) -> None:
    """Each output by its request's place in the dataset: as text, or as token ids if there is no tokenizer."""
    decode, has_text = list, options.get("tokenizer") or not model.is_reference  # looking imports transformers
    if has_text and any(record.token_ids and not record.text for run in runs for record in run.trace.records):
        with suppress(ModelLoadError):
            decode = model.tokenizer(options).decode
    outputs = [
        {index: one.text or decode(one.token_ids) for index, one in enumerate(run.trace.records) if one.status == "ok"}
        for run in runs
    ]
    labelled = [_label(run) | {"outputs": own} for run, own in zip(runs, outputs, strict=True)]
    write_json(path, outputs[0] if len(runs) == 1 else {"runs": labelled})


def _label(run: Run) -> dict[str, Any]:
    return {"backend": run.backend, **run.load._asdict()}
