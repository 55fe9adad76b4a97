"""The leader's view of its workers: it asks them, watches them and dismisses them."""

import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

from autodeploy import errors
from autodeploy.distributed.link import Link, receive_json
from autodeploy.errors import AutoDeployError, EngineError

DISMISSAL = b""
_GRACE_S = 0.5  # a rank's death makes the others fail too, and their reports can arrive first
_BLAME_S = 2.0
_EXIT_S = 5.0


class Crew:
    def __init__(self, links: dict[int, Link], processes: dict[int, subprocess.Popen[bytes]], timeout_s: float) -> None:
        """`processes` has the workers that this process started."""
        self.links, self._processes, self._timeout_s = links, processes, timeout_s
        self._answers: dict[int, deque[Any]] = {rank: deque() for rank in links}
        self._changed = threading.Condition()
        self._failure: AutoDeployError | None = None
        self._listener: Callable[[AutoDeployError], None] = lambda error: None
        self._dismissed = False
        self._thread = threading.Thread(target=self._watch, name="autodeploy-crew", daemon=True)
        self._thread.start()

    def on_failure(self, listener: Callable[[AutoDeployError], None]) -> None:
        """Call `listener` when a worker fails, before the others are stopped. Raises if one already has."""
        with self._changed:
            self.check()
            self._listener = listener

    def check(self) -> None:
        if self._failure is not None:
            raise type(self._failure)(str(self._failure)) from self._failure.__cause__

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """A broken connection or collective is raised as the failure of the worker that caused it."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            if not isinstance(error, AutoDeployError):
                with self._changed:
                    self._changed.wait_for(lambda: self._failure, _BLAME_S)
                self.check()
            raise

    def tell(self, data: Any) -> None:
        for link in self.links.values():
            link.orders.send_bytes(data)

    def answers(self, awaited: str) -> list[Any]:
        """The next report of each worker."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or all(self._answers.values()), self._timeout_s)
            self.check()
            if late := [rank for rank, answers in self._answers.items() if not answers]:
                raise late_error(late, awaited, self._timeout_s)
            return [answers.popleft() for answers in self._answers.values()]

    def dismiss(self, *, politely: bool) -> None:
        """When this returns, the workers that this process started are gone."""
        self._dismissed = True
        if politely and self._failure is None:
            with suppress(OSError):
                self.tell(DISMISSAL)
            self._thread.join(_EXIT_S)
        self._stop()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_S)
        if threading.current_thread() is not self._thread:  # a collection can shut an engine down on any thread
            self._thread.join(_EXIT_S)
            for link in self.links.values():
                link.orders.close()
                link.line.close()
        self._listener = lambda error: None

    def _stop(self) -> None:
        for process in self._processes.values():
            process.kill()
        for link in self.links.values():
            link.hang_up()

    def _watch(self) -> None:
        ranks: dict[Any, int] = {link.line: rank for rank, link in self.links.items()}
        failure, deadline = None, None
        while ranks and (ready := wait(list(ranks), deadline and max(deadline - time.monotonic(), 0))):
            line: Any = ready[0]
            try:
                report = receive_json(line)
            except (EOFError, OSError, ValueError):
                rank = ranks.pop(line)
                if self._dismissed:
                    continue
                failure = EngineError(f"The worker of rank {rank} {self._fate(rank)}.")
                break
            if "error" not in report:
                with self._changed:
                    self._answers[ranks[line]].append(report["value"])
                    self._changed.notify_all()
            elif failure is None:
                kind = getattr(errors, report.get("kind", ""), EngineError)
                failure, deadline = kind(f"Rank {ranks[line]} failed: {report['error']}"), time.monotonic() + _GRACE_S
                failure.__cause__ = RuntimeError(report["trace"]) if "trace" in report else None
        if failure is not None and not self._dismissed:
            with self._changed:
                self._failure, listener = failure, self._listener
                self._changed.notify_all()
            listener(failure)
            self._stop()

    def _fate(self, rank: int) -> str:
        with suppress(KeyError, subprocess.TimeoutExpired, ValueError):
            code = self._processes[rank].wait(_GRACE_S)
            return f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        return "has died, or cannot be reached"


def late_error(ranks: list[int], awaited: str, timeout_s: float) -> EngineError:
    who = f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    return EngineError(f"{who} did not {awaited} in {timeout_s:g} s. If that is expected, raise rendezvous_timeout_s.")
