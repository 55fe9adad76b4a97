"""Reads a recording's pieces off the event loop, and lets go of its file when they are no longer wanted."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from autodeploy.audio.pauses import Piece, cut
from autodeploy.audio.sources import Blocks


class Supply:
    def __init__(self, blocks: Blocks, may_stall: bool, window: int, rate: int) -> None:
        self._blocks, self._pieces = blocks, cut(blocks, window, rate)
        self._threads, self._reading = _Daemons() if may_stall else None, threading.Lock()

    def next(self) -> "asyncio.Future[Piece]":
        return self._run(self._pieces.__next__)

    def abandon(self) -> None:
        """After any read that is under way. Otherwise the file and FFmpeg's threads would wait for the collector."""
        self._run(self._blocks.close)

    def _run(self, function: Callable[[], Any]) -> "asyncio.Future[Any]":
        def alone() -> Any:
            with self._reading:
                return function()

        return asyncio.get_running_loop().run_in_executor(self._threads, alone)


class _Daemons(Executor):
    """A read that never returns would take a pool's thread from other recordings, and keep Python from exiting."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **named))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="autodeploy-pipe", daemon=True).start()
        return future
