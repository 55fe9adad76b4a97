"""`autodeploy transcribe MODEL FILE...`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autodeploy.audio.options import TranscribeOptions
from autodeploy.audio.transcript import FORMATS, Transcript
from autodeploy.cli.engine_flags import Model, flag, with_engine_flags
from autodeploy.errors import AudioError, OptionError
from autodeploy.extras import require_extra
from autodeploy.validation import choice

if TYPE_CHECKING:
    from autodeploy.audio.handle import TranscriptionHandle

_STDIN = "-"


@with_engine_flags
def transcribe(
    model: Model,
    files: Annotated[list[str], typer.Argument(help="Audio or video files. - is standard input.", show_default=False)],
    *,
    format: Annotated[str, flag("format", f"{', '.join(FORMATS)}.")] = "text",
    output_dir: Annotated[Path | None, flag("output_dir", "Write a file for each here, and print nothing.")] = None,
    language: Annotated[str | None, flag("language", "A code such as fr, or a name. Default: detected.")] = None,
    translate: Annotated[bool, flag("translate", "Into English.")] = False,
    prompt: Annotated[str | None, flag("prompt", "Text with the spellings and the style to follow.")] = None,
    options: dict[str, Any],
) -> None:
    """Compile a speech model, then turn audio into text."""
    require_extra("audio", "Reading an audio file", "av")
    settings: dict[str, Any] = {
        "language": language,
        "task": "translate" if translate else "transcribe",
        "prompt": prompt,
    }
    TranscribeOptions.checked(**settings)
    targets = _targets(files, choice("format", format, FORMATS), output_dir)
    if _STDIN in files and sys.stdin.isatty():
        raise OptionError("- is standard input, which is a terminal. Pipe audio into the command, or name a file.")
    if not (found := [name for name in targets if _exists(name)]):
        raise typer.Exit(1)
    from autodeploy import LLM

    with LLM(model, **options) as llm:
        settings["streaming"] = format == "text" and output_dir is None
        handles = [llm.transcribe_async(_source(name), **settings) for name in found]
        done = [_write(name, handle, format, targets) for name, handle in zip(found, handles, strict=True)]
    if sum(done) < len(targets):
        raise typer.Exit(1)


def _targets(files: list[str], format: str, folder: Path | None) -> dict[str, Path | None]:
    if folder is None:
        if len(set(files)) > 1 and format in ("srt", "vtt"):
            raise OptionError(f"Each file's subtitles need a {format} file of their own. Give an --output-dir.")
        return dict.fromkeys(files)
    suffix = "txt" if format == "text" else format
    owners: dict[Path, str] = {}
    for name in dict.fromkeys(files):
        if (target := folder / f"{'stdin' if name == _STDIN else Path(name).stem}.{suffix}") in owners:
            raise OptionError(f"{owners[target]} and {name} would both be written to {target}. Do them apart.")
        owners[target] = name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    return {name: target for target, name in owners.items()}


def _exists(name: str) -> bool:
    if not (exists := name == _STDIN or os.path.exists(name)):
        _complain(name, "There is no such file.")
    return exists


def _source(name: str) -> Any:
    """Unbuffered, since Python aborts if it exits while a thread waits in the buffer of standard input."""
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if name == _STDIN else name


def _write(name: str, handle: "TranscriptionHandle", format: str, targets: dict[str, Path | None]) -> bool:
    target, label, result = targets[name], typer.format_filename(name), Transcript()
    prefix = f"{label}: " * (len(targets) > 1)
    try:
        for result in handle:
            if target is None and format == "text":
                print(prefix + result.text_diff, end="\n" * result.finished, flush=True)
                prefix = ""
    except AudioError as error:
        print(end="\n" * bool(result.text), flush=True)
        return _complain(name, str(error))
    content = result.format(format)
    if format == "json":
        content = json.dumps({"file": label} | result.as_dict(), ensure_ascii=False) + "\n"
    if target is not None:
        try:
            target.write_text(content, "utf-8")
        except OSError as error:
            return _complain(name, f"Cannot write {target}: {error.strerror}.")
    elif format != "text":
        print(content, end="", flush=True)
    for segment in result.segments:
        if segment.truncated:
            print(f"Warning: {label}: words may be missing before {segment.end:g} s.", file=sys.stderr)
    return True


def _complain(name: str, problem: str) -> bool:
    print(f"Error: {typer.format_filename(name)}: {problem}", file=sys.stderr)
    return False
