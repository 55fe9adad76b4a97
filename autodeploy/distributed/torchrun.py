"""Finds the other ranks of a `torchrun` job. Every rank runs the user's program, and meets the others in `LLM`."""

import hmac
import ipaddress
import json
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from autodeploy.distributed.crew import Crew, late_error
from autodeploy.distributed.link import Link
from autodeploy.distributed.local import LOOPBACK
from autodeploy.errors import EngineError, OptionError, first_line

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_GREETING_BYTES = 48
_GREETING_S = 2.0
_KEEPALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 7}  # a silent host is given up in 10 s


class Job(NamedTuple):
    rank: int
    local_rank: int
    local_size: int
    store: dist.Store


def is_launched() -> bool:
    return all(name in os.environ for name in _VARIABLES) and os.environ["WORLD_SIZE"] != "1"


def join_job(world_size: int, timeout_s: float) -> Job:
    if (launched := os.environ["WORLD_SIZE"]) != str(world_size):
        raise OptionError(f"torchrun started {launched} processes, but world_size is {world_size}. Make them equal.")
    try:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
    except (RuntimeError, ValueError) as error:
        raise EngineError(f"The ranks of this torchrun job did not meet: {first_line(error)}") from error
    store = dist.PrefixStore(f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if store.add(f"engines/{rank}", 1) > 1:
        raise OptionError("A torchrun job can start only one sharded engine, since its workers exit with that one.")
    return Job(rank, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), store)


def await_workers(job: Job, world_size: int, timeout_s: float) -> tuple[Crew, list[str]]:
    """The workers, and for each rank the address at which the others can reach it."""
    token, deadline = secrets.token_hex(16), time.monotonic() + timeout_s
    wanted = {_greeting(token, rank, index): (rank, index) for rank in range(1, world_size) for index in (0, 1)}
    found: dict[tuple[int, int], socket.socket] = {}
    host = LOOPBACK if job.local_size == world_size else ""
    both = not host and socket.has_dualstack_ipv6()
    with socket.create_server(
        (host, 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    ) as door:
        job.store.set("leader", json.dumps([door.getsockname()[1], token]))
        while wanted:
            if (left_s := deadline - time.monotonic()) <= 0:
                raise late_error(sorted({rank for rank, _ in wanted.values()}), "join", timeout_s)
            door.settimeout(left_s)
            with suppress(OSError):
                visitor = door.accept()[0]
                visitor.settimeout(_GREETING_S)
                said = visitor.recv(_GREETING_BYTES)
                if any(hmac.compare_digest(said, greeting) for greeting in wanted):
                    found[wanted.pop(said)] = _tuned(visitor)

    lines = [found[rank, 1] for rank in range(1, world_size)]
    theirs, ours = (
        [_plain(end(line)[0]) for line in lines] for end in (socket.socket.getpeername, socket.socket.getsockname)
    )
    own = min(ours, key=lambda address: address.is_loopback)  # as other machines see this one, if there are any
    addresses = [str(own if address.is_loopback else address) for address in (own, *theirs)]
    links = {rank: Link(found[rank, 0], found[rank, 1], timeout_s) for rank in range(1, world_size)}
    return Crew(links, {}, timeout_s), addresses


def call_leader(job: Job, world_size: int, timeout_s: float) -> Link:
    """Anyone who reaches torchrun's store can write to it, so it does not get to say which host the leader is on."""
    try:
        port, token = json.loads(job.store.get("leader"))
    except RuntimeError:
        raise late_error([0], "join", timeout_s) from None
    ends, host = [], LOOPBACK if job.local_size == world_size else os.environ["MASTER_ADDR"]
    try:
        for index in (0, 1):
            ends.append(_tuned(socket.create_connection((host, port), timeout_s)))
            ends[-1].sendall(_greeting(token, job.rank, index))
    except OSError as error:
        raise EngineError(f"Rank {job.rank} cannot reach rank 0 at {host}, port {port}: {error}") from None
    return Link(ends[0], ends[1])


def _greeting(token: str, rank: int, index: int) -> bytes:
    return f"{token} {rank} {index}".encode().ljust(_GREETING_BYTES)


def _plain(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
