"""Shows start-up phases and progress on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Advance = Callable[[int], None]


@contextmanager
def progress_bar(label: str, total: int | None, enabled: bool = True) -> Iterator[Advance]:
    """A bar that vanishes when done. It is drawn only on a terminal or in a notebook."""
    console = Console(file=sys.stderr if _is_terminal() else None, stderr=True) if enabled else None
    if console is None or not (console.is_interactive or console.is_jupyter):
        yield lambda count: None
        return
    columns = (TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    options = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, refresh_per_second=4, **options) as progress:  # type: ignore[arg-type]
        task = progress.add_task(label, total=total)
        yield lambda count: progress.advance(task, count)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class Phases:
    """`with phases(label, total) as advance:` times a phase, and shows it as it starts and ends."""

    def __init__(self, visible: bool) -> None:
        self._visible = visible
        self.seconds: dict[str, float] = {}

    def say(self, text: str, end: str = "\n") -> None:
        if self._visible:
            print(text, end=end, file=sys.stderr, flush=True)

    @contextmanager
    def __call__(self, label: str, total: int | None = None) -> Iterator[Advance]:
        started, line, terminal = time.perf_counter(), f"  {label:<28}", _is_terminal()
        self.say("" if terminal else line, end="")  # a log, too, must show what is being waited for
        try:
            with progress_bar(line, total, self._visible and terminal) as advance:
                yield advance
        finally:
            self.seconds[label] = time.perf_counter() - started
            self.say(f"{line if terminal else ''}{self.seconds[label]:6.1f} s")
