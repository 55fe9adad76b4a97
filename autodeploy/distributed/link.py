"""The connections between the leader and one worker. Nothing here imports torch, and nothing is pickled."""

import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_PARENT_CHECK_S = 1.0


class Link:
    """`orders` carries bytes from the leader. `line` carries the worker's rare reports, and closes when either ends.

    They are apart so that a busy worker still sees its leader go, and so that TCP can probe a line that is idle.
    """

    def __init__(self, orders: socket.socket, line: socket.socket, timeout_s: float | None = None) -> None:
        for own in (orders, line):
            own.setblocking(True)
            own.set_inheritable(False)
        if timeout_s is not None:
            orders.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(timeout_s) + 1, 0))
        self.orders, self.line = Connection(orders.detach()), Connection(line.detach())

    def hang_up(self) -> None:
        """End both connections, also for a thread that waits on one, and for a fork that has a copy."""
        for connection in (self.orders, self.line):
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as own:
                own.shutdown(socket.SHUT_RDWR)


def send_json(connection: Connection, value: Any) -> None:
    connection.send_bytes(json.dumps(value, default=int).encode())


def receive_json(connection: Connection) -> Any:
    return json.loads(connection.recv_bytes())


def exit_with_leader(
    link: Link, rank: int, parent: int | None = None, clean_up: Callable[[], None] = lambda: None
) -> threading.Event:
    """End this process when the leader goes, whatever it is doing, unless the returned event has been set."""
    dismissed = threading.Event()

    def watch() -> None:
        with suppress(OSError):
            while not link.line.poll(_PARENT_CHECK_S) and parent in (None, os.getppid()):
                pass
        if not dismissed.is_set():
            with suppress(Exception):
                clean_up()
                if parent is None:  # under a launcher, which shows each rank's output
                    print(f"Rank {rank} stops: rank 0 has failed or gone.", file=sys.stderr, flush=True)
            os._exit(1)

    threading.Thread(target=watch, name="autodeploy-lifeline", daemon=True).start()
    return dismissed
