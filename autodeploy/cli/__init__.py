"""The `autodeploy` command. A command imports torch only when it runs, so that help is instant."""

import gc
import sys

import typer

from autodeploy import __version__
from autodeploy.cli.bench import bench
from autodeploy.cli.check import check
from autodeploy.cli.explain import explain
from autodeploy.cli.generate import generate
from autodeploy.cli.serve import serve
from autodeploy.cli.transcribe import transcribe
from autodeploy.errors import AutoDeployError

_GC_THRESHOLD = 50_000  # at the default, collecting takes an eighth of a compilation

app = typer.Typer(
    help="Compile a Hugging Face model into a fast inference engine. `autodeploy MODEL` is short for `generate`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(serve)
app.command()(transcribe)
app.command()(explain)
app.command()(check)
app.add_typer(bench, name="bench")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        print(f"autodeploy {__version__}")
        return
    gc.set_threshold(_GC_THRESHOLD)
    command = typer.main.get_command(app)
    if arguments and arguments[0] not in (*command.commands, "-h", "--help"):  # type: ignore[attr-defined]
        arguments = ["generate", *arguments]
    try:
        command(arguments, prog_name="autodeploy")
    except AutoDeployError as error:
        sys.exit(f"Error: {error}")
