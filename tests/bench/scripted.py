"""Backends whose behaviour is known, and a clock that makes their timings exact on a busy machine."""

import asyncio
import os
import selectors
import signal
import subprocess
import sys
import time
from pathlib import Path

from autodeploy.bench.protocol import Chunk, Facts

FAIL, STALL, SHORT, ENDLESS, STOP, CRASH = range(1, 7)
"""A prompt that starts with one of these ids does that."""


class Scripted:
    """The first token comes after `first_s`, and each other one `gap_s` later. Tokens repeat the prompt's last."""

    def __init__(self, setup):
        self._setup, self.cancelled, self.in_flight, self.most_in_flight = setup, 0, 0, 0
        self._first_s, self._gap_s = setup.options.get("first_s", 0.002), setup.options.get("gap_s", 0.001)
        self.facts = Facts(version=str(os.getpid()), random_weights=setup.random_weights, settings=setup.options)
        if setup.options.get("hang"):
            self._signal_stall(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
            time.sleep(600)

    async def generate(self, request):
        action, count = request.input_ids[0], request.output_tokens
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield Chunk(0)
            await asyncio.sleep(self._first_s)
            if action == FAIL:
                raise RuntimeError("an illegal memory access")
            if action == CRASH:
                os.kill(os.getpid(), signal.SIGKILL)
            if action == STALL:
                self._signal_stall()
                await asyncio.Event().wait()
            for index in range({SHORT: count - 1, STOP: 2, ENDLESS: 10**9}.get(action, count)):
                await asyncio.sleep(self._gap_s if index else 0)
                yield Chunk(1, request.input_ids[-1:], stopped=action == STOP and index == 1)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.in_flight -= 1

    def stats(self):
        return {"running": self.in_flight}

    def close(self):
        pass

    def _signal_stall(self, *other_pids):
        if path := self._setup.options.get("stall_file"):
            Path(f"{path}.new").write_text(" ".join(map(str, [os.getpid(), *other_pids])))
            Path(f"{path}.new").rename(path)


class VirtualClockLoop(asyncio.SelectorEventLoop):
    """Where it would wait, it moves its clock instead."""

    def __init__(self):
        self._now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._skip
        super().__init__(selector)

    def time(self):
        return self._now

    def _skip(self, timeout):
        assert timeout is not None, "nothing is scheduled, so this would wait for ever"
        self._now += timeout
        return []
