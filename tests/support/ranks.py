"""Sharded engines to test with."""

import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from support.engines import PATIENCE_S, TOLERANCE, exactly, random_prompts

TESTS = Path(__file__).parent.parent
ENVIRONMENT = {"PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}", "OMP_NUM_THREADS": "1"}


class ForkedWorker:
    """Stands in for `Popen`: the same program in a real process, forked from one that has already imported torch."""

    def __init__(self, command, pass_fds, **unused):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["autodeploy.distributed.follower"])
        ends = [socket.socket(fileno=os.dup(file)) for file in pass_fds]
        code = (
            "import os, torch; from autodeploy.distributed.worker import main; torch.set_num_threads(1); "
            "main(rank, os.getppid(), *(end.detach() for end in ends), scratch)"
        )
        names = {"rank": command[-5], "ends": ends, "scratch": command[-1]}
        self._process = context.Process(target=exec, args=(code, names), daemon=True)
        self._process.start()
        for end in ends:
            end.close()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, timeout):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("worker", timeout)
        return self._process.exitcode


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def scores(llm, lengths=(1, 5, 23, 40)):
    """The tokens and logprobs of one mixed batch, in which some requests sample and some have penalties."""
    params = [
        exactly(6 + n, temperature=n % 2, seed=n, repetition_penalty=1 + n / 10, logprobs=2, prompt_logprobs=2)
        for n in range(len(lengths))
    ]
    outputs = [result.outputs[0] for result in llm.generate(random_prompts(*lengths), params)]
    entries = [entry for output in outputs for entry in (*output.prompt_logprobs[1:], *output.logprobs)]
    return [output.token_ids for output in outputs], [next(iter(entry.values())).logprob for entry in entries]


def assert_same_scores(got, want):
    assert got[0] == want[0]
    np.testing.assert_allclose(got[1], want[1], rtol=0, atol=TOLERANCE)


def python(*arguments, **options):
    command, options = [sys.executable, *map(str, arguments)], {"env": os.environ | ENVIRONMENT} | options
    return subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE_S, **options)
