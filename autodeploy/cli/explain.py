"""`autodeploy explain MODEL`."""

from pathlib import Path
from typing import Annotated, Any

from rich.console import Console

from autodeploy.cli.engine_flags import Model, flag, with_engine_flags
from autodeploy.errors import AutoDeployError, OptionError

_LOG_WIDTH = 160  # a pipe has no width, and rich's 80 would break module paths


@with_engine_flags
def explain(
    model: Model,
    *,
    html: Annotated[Path | None, flag("html", "Also write one page, with drawings, to this file.")] = None,
    diff: Annotated[bool, flag("diff", "Also print one layer's code, before and after the passes.")] = False,
    options: dict[str, Any],
) -> None:
    """Show what matched, the kernels chosen and the memory plan, without weights. Exits with 1 on a refusal."""
    if html is not None and not html.parent.is_dir():  # before the wait
        raise OptionError(f"Cannot write {html}: there is no folder {html.parent}.")

    from autodeploy import transforms
    from autodeploy.explain import explain as work_out

    result = work_out(model, **options)
    Console(width=None if Console().is_terminal else _LOG_WIDTH).print(result)
    if diff and result.reports:
        print(f"\n{transforms.diff(result.reports)}")
    if html is not None:
        try:
            html.write_text(result.html(), encoding="utf-8")
        except OSError as error:
            raise OptionError(f"Cannot write {html}: {error.strerror}. Give --html another file.") from None
    if result.refusal:
        raise AutoDeployError(result.refusal)
