"""`autodeploy bench --model MODEL prepare-dataset --output FILE DISTRIBUTION`."""

from pathlib import Path
from typing import Annotated

import typer

from autodeploy.bench.synthetic import Lengths, normal, ordinary_ids, synthesise, uniform
from autodeploy.cli.engine_flags import flag
from autodeploy.errors import OptionError

Count = Annotated[int, flag("num_requests", "How many to write.", min=1)]

prepare_dataset = typer.Typer(help="Write a dataset of random token ids.", no_args_is_help=True)


def chosen_model(context: typer.Context) -> tuple[str, str | None]:
    """The name and the path that were given to `bench`."""
    name, path = context.obj
    if not (name or path):
        raise OptionError("Name the model before the command: autodeploy bench --model MODEL throughput ...")
    return name or path, path


@prepare_dataset.callback()
def _choose_file(
    context: typer.Context,
    output: Annotated[Path | None, flag("output", "The file to write.")] = None,
    random_seed: Annotated[int, flag("random_seed", "The same seed gives the same file.")] = 420,
) -> None:
    context.meta["dataset"] = output, random_seed


@prepare_dataset.command()
def token_norm_dist(
    context: typer.Context,
    *,
    num_requests: Count,
    input_mean: Annotated[int, flag("input_mean", "Tokens in a prompt.")],
    input_stdev: Annotated[float, flag("input_stdev", "Their standard deviation.")] = 0,
    output_mean: Annotated[int, flag("output_mean", "Tokens to generate.")],
    output_stdev: Annotated[float, flag("output_stdev", "Their standard deviation.")] = 0,
) -> None:
    """Lengths from normal distributions, and at least 1."""
    _write(context, num_requests, normal("input", input_mean, input_stdev), normal("output", output_mean, output_stdev))


@prepare_dataset.command()
def token_unif_dist(
    context: typer.Context,
    *,
    num_requests: Count,
    input_min: Annotated[int, flag("input_min", "The fewest tokens in a prompt.")],
    input_max: Annotated[int, flag("input_max", "The most.")],
    output_min: Annotated[int, flag("output_min", "The fewest tokens to generate.")],
    output_max: Annotated[int, flag("output_max", "The most.")],
) -> None:
    """Lengths from uniform distributions, both ends included."""
    _write(context, num_requests, uniform("input", input_min, input_max), uniform("output", output_min, output_max))


def _write(context: typer.Context, count: int, inputs: Lengths, outputs: Lengths) -> None:
    from autodeploy.bench.dataset import format_lines
    from autodeploy.bench.files import require_writable, write_lines
    from autodeploy.bench.model import open_model

    path, seed = context.meta["dataset"]
    if path is None:
        raise OptionError("Name the file before the distribution: prepare-dataset --output FILE token-norm-dist ...")
    require_writable([path])
    ids = ordinary_ids(open_model(*chosen_model(context)).config)
    write_lines(path, format_lines(synthesise(count, inputs, outputs, ids, seed)))
    typer.echo(f"Wrote {count:,} requests to {path}.", err=True)
