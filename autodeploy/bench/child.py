"""Runs a function in a fresh process, which has the device to itself and cannot outlive its parent."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autodeploy.errors import AutoDeployError, first_line

_GRACE_S = 5.0
_START = "from autodeploy.bench.child import serve; serve()"


@dataclass
class Outcome:
    results: list[Any] = field(default_factory=list)
    """All that the function yielded, also if it failed later."""
    error: str | None = None
    interrupted: bool = False


def run_in_child(
    function: Callable[..., Iterable[Any] | None], *arguments: Any, env: Mapping[str, str] | None = None
) -> Outcome:
    """Ctrl-C is passed on, and the child is killed if it has not ended a few seconds later, or at a second one."""
    outcome = Outcome()
    with _sigterm_as_ctrl_c(), tempfile.TemporaryDirectory(prefix="autodeploy-bench-") as folder:
        Path(folder, "job").write_bytes(pickle.dumps((function, arguments)))
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # the package need not be installed
        environment = {**os.environ, "PYTHONPATH": paths, **(env or {})}
        command = [sys.executable, "-P", "-c", _START, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as child:
            try:
                child.wait()
            except KeyboardInterrupt:
                outcome.interrupted = True
                with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
                    child.send_signal(signal.SIGINT)
                    child.wait(_GRACE_S)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # the workers of an engine, too
        messages = list(_read(Path(folder, "results")))
    outcome.results = [value for kind, value in messages if kind == "result"]
    endings = [value for kind, value in messages if kind == "end"]
    outcome.error = endings[0] if endings else None if outcome.interrupted else _death(child.returncode)
    return outcome


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """A scheduler's time limit then still leaves a report, and no temporary checkpoint."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _read(path: Path) -> Iterator[tuple[str, Any]]:
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def _death(status: int) -> str:
    return f"Its process was killed by signal {-status}." if status < 0 else f"Its process exited with status {status}."


def describe(error: BaseException) -> str:
    if isinstance(error, AutoDeployError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}" if str(error).strip() else type(error).__name__


def serve() -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    threading.Thread(target=_follow_parent, daemon=True).start()
    folder, error = Path(sys.argv[1]), None
    with (folder / "results").open("wb", buffering=0) as file:
        try:
            function, arguments = pickle.loads((folder / "job").read_bytes())
            for result in function(*arguments) or ():
                file.write(pickle.dumps(("result", result)))
        except KeyboardInterrupt:
            pass
        except Exception as cause:
            error = describe(cause)
            if not isinstance(cause, AutoDeployError):
                traceback.print_exc()
        file.write(pickle.dumps(("end", error)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a stalled thread must not hold up the report


def _follow_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os.killpg(0, signal.SIGKILL)
