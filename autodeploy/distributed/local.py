"""Starts workers on this machine. They run our own module, so the user's script is never imported again."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from autodeploy.distributed.crew import Crew
from autodeploy.distributed.link import Link
from autodeploy.errors import EngineError

LOOPBACK = "127.0.0.1"


def start_workers(world_size: int, scratch: Path, timeout_s: float) -> Crew:
    """`scratch` is a folder that they delete if this process dies."""
    path = [*(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))]
    if (home := str(Path(__file__).parents[2])) not in path:
        path.append(home)
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // world_size))}
    environment = threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(path)}
    links, processes = {}, {}
    try:
        for rank in range(1, world_size):
            (orders, their_orders), (line, their_line) = socket.socketpair(), socket.socketpair()
            links[rank], files = Link(orders, line, timeout_s), (their_orders.fileno(), their_line.fileno())
            arguments = map(str, (rank, os.getpid(), *files, scratch))
            with their_orders, their_line:
                processes[rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "autodeploy.distributed.worker", *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=files,
                    start_new_session=True,  # Ctrl-C is for the leader, which may go on afterwards
                )
    except BaseException as error:
        Crew(links, processes, timeout_s).dismiss(politely=False)
        if isinstance(error, OSError):
            raise EngineError(f"Cannot start the worker of rank {rank}: {error}") from error
        raise
    return Crew(links, processes, timeout_s)
