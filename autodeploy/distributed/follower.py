"""A worker's life: it is briefed, loads its part, and repeats the leader's steps until it is dismissed."""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch.distributed as dist

from autodeploy.compile import storage
from autodeploy.distributed.crew import DISMISSAL
from autodeploy.distributed.link import Link, receive_json, send_json
from autodeploy.distributed.rank import Rank, device_of, sample_digest, software
from autodeploy.distributed.steps import FollowingRunner
from autodeploy.errors import AutoDeployError, ModelLoadError, first_line
from autodeploy.frontend.hub import find_model
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.runtime.config import Limits, Planner, Program
from autodeploy.runtime.runner import Runner
from autodeploy.startup import start_runner
from autodeploy.weights.checkpoint import Checkpoint, open_checkpoint


class Seat(NamedTuple):
    rank: int
    local_rank: int
    local_size: int | None
    """None if all ranks are on this machine."""
    model: Any = None
    """As this rank's own program named it. By default, the leader's folder."""


class _Follower(Rank):
    def __init__(self, link: Link, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._link = link

    def smallest(self, number: int, awaited: str) -> int:
        send_json(self._link.line, {"value": number})
        return receive_json(self._link.orders)

    def runner(self, program: Program, limits: Limits, planner: Planner | None) -> Runner:
        return FollowingRunner(self.with_leaders_tokens(program), limits, planner)

    def close(self, cleanly: bool = False) -> None:
        self._disconnect()


def follow(
    link: Link, seat: Seat, store: Callable[[], dist.Store], on_dismissal: Callable[[], None] = lambda: None
) -> None:
    """Returns when the engine has been shut down. After a failure, it waits for the leader to end this process."""
    try:
        follower, runner = _start(link, seat, store)
        with runner.on_device():
            in_flight = None
            while (message := link.orders.recv_bytes()) != DISMISSAL:
                launched = runner.repeat(message)
                if in_flight:
                    in_flight.wait()
                in_flight = launched
            if in_flight:
                in_flight.wait()
    except Exception as error:
        is_ours = isinstance(error, AutoDeployError)
        text = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
        details = {"kind": type(error).__name__} if is_ours else {"trace": traceback.format_exc()}
        with suppress(OSError):
            send_json(link.line, {"error": text, **details})
        threading.Event().wait()
    on_dismissal()
    link.hang_up()
    del runner
    follower.close()


def _start(link: Link, seat: Seat, store: Callable[[], dist.Store]) -> tuple[_Follower, Any]:
    send_json(link.line, {"value": software()})
    brief = receive_json(link.orders)
    model = storage.from_bytes(link.orders.recv_bytes())
    checkpoint: Any = {}
    for _ in range(brief["tensors"]):
        checkpoint |= safetensors.torch.load(link.orders.recv_bytes())
    options = Options(**brief["options"])
    local_size = seat.local_size or options.mesh.world_size
    options.device = device_of(options, seat.local_rank, local_size)
    if brief["folder"]:
        checkpoint = _open(seat.model, brief, options)
    follower = _Follower(link, seat.rank, local_size, store, brief["name"], brief["address"])
    return follower, start_runner(model, checkpoint, options, Phases(False), follower).runner


def _open(model: Any, brief: dict[str, Any], options: Options) -> Checkpoint:
    folder = find_model(model, options.revision) if isinstance(model, str | PathLike) else Path(brief["folder"])
    checkpoint = open_checkpoint(folder)
    if sample_digest(checkpoint) != brief["digest"]:
        raise ModelLoadError(f"The weights in {folder} are not those of rank 0. Give every machine the same files.")
    return checkpoint
