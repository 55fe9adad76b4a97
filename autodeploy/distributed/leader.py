"""Rank 0 of a sharded engine."""

import dataclasses
import os
import secrets
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from autodeploy.compile import storage
from autodeploy.compile.model import CompiledModel
from autodeploy.distributed import local, torchrun
from autodeploy.distributed.crew import late_error
from autodeploy.distributed.follower import Seat, follow
from autodeploy.distributed.groups import file_store
from autodeploy.distributed.link import Link, exit_with_leader, send_json
from autodeploy.distributed.rank import Rank, device_of, sample_digest, software
from autodeploy.distributed.steps import LeadingRunner
from autodeploy.errors import AutoDeployError, EngineError, OptionError, UnsupportedModelError
from autodeploy.frontend.info import ModelSource
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.runtime.config import Limits, Planner, Program
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.runner import Runner
from autodeploy.startup import Speculation, start_engine
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.loading import load_weights
from autodeploy.weights.recipes import as_stored

_LEADERS_OWN = (
    "tokenizer",
    "transforms",
    "model_kwargs",
    "dtype",
    "device",
    "speculative_config",
    "guided_decoding_backend",
)


def lead_or_follow(model: Any, options: Options, phases: Phases) -> "Leader":
    """Start or meet the workers. On the other ranks of a torchrun job, serve as one, and then exit."""
    size, timeout_s = options.mesh.world_size, options.rendezvous_timeout_s
    if not torchrun.is_launched():
        return Leader(options, None)
    job = torchrun.join_job(size, timeout_s)
    if job.local_size < size and options.allreduce_strategy == "SYMM_MEM":
        raise OptionError("allreduce_strategy='SYMM_MEM' needs all ranks on one machine. Use 'NCCL'.")
    if job.rank == 0:
        with phases("Meet the other ranks"):
            return Leader(options, job)
    link = torchrun.call_leader(job, size, timeout_s)
    dismissed = exit_with_leader(link, job.rank)
    follow(link, Seat(job.rank, job.local_rank, job.local_size, model), lambda: job.store, dismissed.set)
    raise SystemExit(0)


class Leader(Rank):
    """Made before the model is compiled, so that the workers start meanwhile."""

    def __init__(self, options: Options, job: torchrun.Job | None) -> None:
        size, timeout_s = options.mesh.world_size, options.rendezvous_timeout_s
        local_size = job.local_size if job else size
        device_of(options, 0, local_size)
        self._scratch = scratch = None if job else Path(tempfile.mkdtemp(prefix="autodeploy-"))
        if job:
            self._crew, self._addresses = torchrun.await_workers(job, size, timeout_s)
        else:
            assert scratch is not None
            self._crew, self._addresses = local.start_workers(size, scratch, timeout_s), [local.LOOPBACK] * size
        name = f"autodeploy-{secrets.token_hex(8)}"
        super().__init__(0, local_size, lambda: job.store if job else file_store(scratch), name, self._addresses[0])
        self._owner, self._closing = os.getpid(), threading.RLock()
        self._closed = False

    def start(
        self,
        models: list[CompiledModel],
        source: ModelSource,
        checkpoint: Checkpoint,
        options: Options,
        phases: Phases,
        speculation: Speculation | None,
    ) -> Engine:
        self._crew.on_failure(lambda error: self._abort())
        with self._crew.blaming():
            with phases("Start the workers"):
                for rank, theirs in zip(self._crew.links, self._crew.answers("start"), strict=True):
                    if theirs != software():
                        raise EngineError(f"Rank {rank} has {theirs}, and rank 0 has {software()}. Install the same.")
                self._brief(models, source, checkpoint, options)
            engine = start_engine(models[0], checkpoint, options, phases, speculation, self)

        def fail(error: AutoDeployError) -> None:
            engine.fail(f"The engine failed: {error}", error)
            self._abort()

        try:
            self._crew.on_failure(fail)
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def check(self) -> None:
        self._crew.check()

    def smallest(self, number: int, awaited: str) -> int:
        number = min(number, *self._crew.answers(awaited))
        for link in self._crew.links.values():
            send_json(link.orders, number)
        return number

    def runner(self, program: Program, limits: Limits, planner: Planner | None) -> Runner:
        assert self._group is not None
        return LeadingRunner(self._crew, self._group, self.with_leaders_tokens(program), limits, planner)

    def close(self, cleanly: bool = False) -> None:
        if os.getpid() != self._owner:  # a fork's exit must not dismiss its parent's workers
            return
        with self._closing:
            if not self._closed:
                self._closed = True
                self._crew.dismiss(politely=cleanly)
                if not cleanly:
                    self._abort()
                self._disconnect()
                if self._scratch:
                    shutil.rmtree(self._scratch, ignore_errors=True)

    def _brief(
        self, models: list[CompiledModel], source: ModelSource, checkpoint: Checkpoint, options: Options
    ) -> None:
        """Send each worker its options and its model, and its weights if they are in no file."""
        fields = {x.name: getattr(options, x.name) for x in dataclasses.fields(options) if x.name not in _LEADERS_OWN}
        shared = {name: dataclasses.asdict(x) if dataclasses.is_dataclass(x) else x for name, x in fields.items()}  # type: ignore
        if drafts := options.speculative_config:  # only the leader drafts, but all must pad its steps alike
            sizes = {"max_draft_len": drafts.max_draft_len, "max_concurrency": drafts.max_concurrency}
            shared["speculative_config"] = {"decoding_type": "NGram", **sizes}
        folder = os.path.abspath(source.folder) if source.folder and checkpoint else None
        for rank, link in self._crew.links.items():
            model, is_sent = models[rank], bool(checkpoint) and folder is None
            brief = {
                "options": shared | {"device": str(options.device), "verbose": False},
                "name": self._name,
                "address": self._addresses[rank],
                "folder": folder,
                "digest": folder and sample_digest(checkpoint),
                "tensors": len(model.recipes) if is_sent else 0,
            }
            try:
                send_json(link.orders, brief)
                _send_with_weights(link, model, checkpoint) if is_sent else _send(link, model)
            except BlockingIOError:
                raise late_error([rank], "take its model", options.rendezvous_timeout_s) from None


def _send(link: Link, model: CompiledModel) -> None:
    try:
        link.orders.send_bytes(storage.to_bytes(model))
    except TypeError as error:
        raise UnsupportedModelError(
            f"Workers get the compiled model as plain data, and {error}. A pass may emit aten's ops and autodeploy's."
        ) from None


def _send_with_weights(link: Link, model: CompiledModel, checkpoint: Checkpoint) -> None:
    recipes = {name: as_stored(name, recipe)[0] for name, recipe in model.recipes.items()}
    _send(link, dataclasses.replace(model, recipes=dict(recipes), constants={}))
    for name, recipe in model.recipes.items():
        tensors = load_weights(as_stored(name, recipe)[1], checkpoint, model.constants, torch.device("cpu"))
        link.orders.send_bytes(safetensors.torch.save(tensors))
