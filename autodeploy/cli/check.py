"""`autodeploy check MODEL`."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from autodeploy.cli.engine_flags import Model, flag, with_engine_flags


@with_engine_flags
def check(
    model: Model,
    *,
    sequences: Annotated[int, flag("sequences", "How many run together.")] = 12,
    prompt_length: Annotated[int, flag("prompt_length", "Tokens in the longest prompt.")] = 400,
    options: dict[str, Any],
) -> None:
    """Compare logprobs with transformers in float32. Exits with 1 on a mismatch."""
    from autodeploy.check import check as compare

    result = compare(model, sequences=sequences, prompt_length=prompt_length, **options)
    dtype = str(result.dtype).removeprefix("torch.")
    table = Table("Mean logprob error", f"autodeploy, {dtype}", f"transformers, {dtype}", "Allowed", "", box=None)
    for row in result.comparisons:
        own = "-" if row.own_error is None else f"{row.own_error:.2e}"
        table.add_row(row.name, f"{row.error:.2e}", own, f"{row.allowed:.2e}", "ok" if row.passed else "too large")
    Console().print(table)
    print("PASSED" if result.passed else "FAILED: the engine's output differs from transformers'.")
    raise typer.Exit(0 if result.passed else 1)
