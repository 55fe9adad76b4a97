"""The program of a worker that the leader started on its own machine."""

import os
import shutil
import socket
import sys

from autodeploy.distributed.link import Link, exit_with_leader


def main(rank: str, parent: str, orders: str, line: str, scratch: str) -> None:
    link = Link(socket.socket(fileno=int(orders)), socket.socket(fileno=int(line)))
    exit_with_leader(link, int(rank), int(parent), lambda: shutil.rmtree(scratch, ignore_errors=True))

    # Only now: importing torch takes seconds, in which the leader can die.
    from autodeploy.distributed.follower import Seat, follow
    from autodeploy.distributed.groups import file_store

    follow(link, Seat(int(rank), int(rank), None), lambda: file_store(scratch))
    os._exit(0)  # tearing down a device's context and communicators can only delay the end


if __name__ == "__main__":
    main(*sys.argv[1:])
