"""Reads and writes trtllm-bench's datasets: a JSON object on each line."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.bench.protocol import Request
from autodeploy.errors import OptionError
from autodeploy.validation import integer


@dataclass(frozen=True)
class Line:
    place: str
    prompt: str | list[int]
    output_tokens: int
    task_id: int | str


def read_lines(path: Path, limit: int | None = None) -> list[Line]:
    """Needs no model. Lines after the first `limit` requests are not looked at."""
    lines: list[Line] = []
    for number, text in enumerate(_text_lines(path), 1):
        if len(lines) == limit:
            break
        if text := text.removeprefix("\ufeff").strip():  # joined files have a BOM at each seam
            with _at(place := f"{path}, line {number}"):
                lines.append(_parse(place, text, len(lines)))
    if not lines:
        raise OptionError(f"{path} holds no requests. `autodeploy bench prepare-dataset` writes some.")
    return lines


def to_requests(lines: Iterable[Line], vocab_size: int | None, encode: Callable[[str], list[int]]) -> list[Request]:
    requests = []
    for line in lines:
        with _at(line.place):
            ids = encode(line.prompt) if isinstance(line.prompt, str) else line.prompt
            if not ids:
                raise OptionError("The prompt has no tokens.")
            if vocab_size and max(ids) >= vocab_size:
                raise OptionError(f"The token id {max(ids)} is outside this model's vocabulary of {vocab_size}.")
        requests.append(Request(ids, line.output_tokens, line.task_id))
    return requests


def format_lines(requests: Iterable[Request]) -> Iterator[str]:
    for ids, output_tokens, task_id in requests:
        entry = {"task_id": task_id, "input_ids": ids, "output_tokens": output_tokens}
        yield json.dumps(entry, separators=(",", ":")) + "\n"


def _text_lines(path: Path) -> list[str]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise OptionError(f"{path}, line {number}: This is not {error.encoding} text. Save it as UTF-8.") from None
    return re.split(r"\r\n?|\n", text)  # splitlines would also cut a prompt at U+2028


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{place}: {error}") from None


def _parse(place: str, text: str, index: int) -> Line:
    try:
        entry = json.loads(text)
    except json.JSONDecodeError as error:
        raise OptionError(f"Not JSON at column {error.colno}: {error.msg}. Give one object on each line.") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"Not usable JSON: {error}.") from None
    if not isinstance(entry, dict):
        raise OptionError(f"Expected an object with input_ids and output_tokens, not {text:.40}.")
    if "output_tokens" not in entry:
        raise OptionError("output_tokens is missing.")
    task_id = entry.get("task_id")
    task_id = task_id if isinstance(task_id, int | str) else index
    return Line(place, _prompt(entry), integer("output_tokens", entry["output_tokens"], 1), task_id)


def _prompt(entry: dict[str, Any]) -> str | list[int]:
    for key in ("input_ids", "logits"):
        if (ids := entry.get(key)) is None:
            continue
        if not isinstance(ids, list) or set(map(type, ids)) != {int} or min(ids) < 0:
            raise OptionError(f"{key} must be a list of one or more token ids, none negative, not {ids!r:.60}.")
        return ids
    if not isinstance(text := entry.get("prompt"), str) or not text:
        raise OptionError("Give input_ids, or a prompt with some text.")
    if re.search("[\ud800-\udfff]", text):
        raise OptionError("The prompt is not valid Unicode.")
    return text
