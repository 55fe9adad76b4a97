"""From a compiled model to a running engine."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from autodeploy.compile.kernels import Kernels, TritonKernels, kernels_for
from autodeploy.compile.lowering import lower, require_support
from autodeploy.compile.model import CompiledModel
from autodeploy.errors import NotEnoughMemoryError
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.runtime.config import Limits, Planner, Program
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.speculation.speculator import Speculator
from autodeploy.runtime.tables import PageTables, Paging
from autodeploy.sizing import (
    fitting_encoder,
    fitting_length,
    limits_for,
    pool_capacity,
    require_room,
    with_memory_share,
)
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.loading import loading_weights


class Peers:
    """The other ranks, as start-up meets them. One device has none."""

    def sharing(self, device: torch.device) -> int:
        """The ranks that draw on this device's memory."""
        return 1

    def connect(self, model: CompiledModel, kernels: Kernels, options: Options) -> Kernels:
        """`kernels`, with collectives."""
        return kernels

    def runner(self, program: Program, limits: Limits, planner: Planner | None) -> Runner:
        return Runner(program, limits, planner)

    def smallest(self, number: int, awaited: str) -> int:
        """Of every rank's `number`. A rank that is late is said not to have done what is `awaited`."""
        return number

    def check(self) -> None:
        """Raise if another rank has failed."""

    def close(self, cleanly: bool = False) -> None:
        """Let the other ranks go."""


class Started(NamedTuple):
    runner: Runner
    limits: Limits
    paging: Paging
    num_pages: int


class Speculation(NamedTuple):
    speculator: Callable[[Scheduler, Limits], Speculator]
    memory_share: float = 1.0
    """Of what the cache would otherwise take, now that a draft model has its own."""


def start_engine(
    model: CompiledModel,
    checkpoint: Checkpoint,
    options: Options,
    phases: Phases,
    speculation: Speculation | None = None,
    peers: Peers | None = None,
) -> Engine:
    peers, options = peers or Peers(), with_memory_share(options, speculation.memory_share) if speculation else options
    runner, limits, paging, num_pages = start_runner(model, checkpoint, options, phases, peers)
    tables = PageTables(paging, num_pages, limits.max_batch_size + 1, limits.max_seq_len, limits.reuse_prefixes)
    scheduler = Scheduler(limits, tables, model.info.vocab_size)
    return Engine(
        runner, scheduler, limits, peers.close, speculation.speculator(scheduler, limits) if speculation else None
    )


def start_runner(
    model: CompiledModel, checkpoint: Checkpoint, options: Options, phases: Phases, peers: Peers
) -> Started:
    device, limits = options.device, limits_for(model, options)
    with _memory_errors(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernels = kernels_for(options.attn_backend, device)
        require_support(model, kernels)
        require_room(model, device, sharing := peers.sharing(device))
        runner = _load(model, checkpoint, kernels, limits, options, phases, peers)
        with phases("Allocate the cache"):
            paging = Paging.of(model.cache_layout, limits)
            # A rank with fewer KV heads has smaller pages, and needs more of them for the same state.
            paging = dataclasses.replace(paging, state_pages=-peers.smallest(-paging.state_pages, "load the weights"))
            own = pool_capacity(model, runner, paging, limits, with_memory_share(options, 1 / sharing))
            capacity = peers.smallest(own, "measure the free memory")
            limits = fitting_encoder(model, paging, capacity, limits)
            limits = dataclasses.replace(limits, max_seq_len=fitting_length(paging, capacity, limits, options))
            runner.allocate(capacity + 1, limits.max_seq_len, paging)
        if limits.max_seq_len < model.max_seq_len:
            phases.say(f"  max_seq_len is {limits.max_seq_len:,}, not {model.max_seq_len:,}: the cache holds no more.")
        if limits.capture:
            with phases("Capture CUDA graphs", len(runner.plan())) as advance:
                runner.capture(advance)
        peers.smallest(0, "get ready")
    return Started(runner, limits, paging, capacity + 1)


def _load(
    model: CompiledModel,
    checkpoint: Checkpoint,
    kernels: Kernels,
    limits: Limits,
    options: Options,
    phases: Phases,
    peers: Peers,
) -> Runner:
    """On a GPU, the kernels compile while the weights load."""
    device, on_gpu = options.device, options.device.type == "cuda"
    with phases("Load FlashInfer") if "flashinfer" in options.attn_backend else nullcontext():
        planner = kernels.start(model, limits)
    connected = peers.connect(model, kernels, options)
    with loading_weights(model.recipes, checkpoint, model.constants, device) as (weights, wait):

        def finish_loading() -> None:
            with phases("Load the weights", model.weight_bytes) as advance:

                def on_bytes(count: int) -> None:
                    peers.check()
                    advance(count)

                wait(on_bytes)

        if not on_gpu:
            finish_loading()
        with nullcontext() if on_gpu else phases("Pack the weights"):
            program = lower(model, weights, connected, device, options.uses_compile)
        runner = peers.runner(program, limits, planner)
        if on_gpu or options.uses_compile:
            in_parallel = isinstance(kernels, TritonKernels) and on_gpu
            with phases("Compile the kernels"), kernels.launcher.compiling() if in_parallel else nullcontext():  # type: ignore[attr-defined]
                runner.visit_sizes()
        if on_gpu:
            finish_loading()
    return runner


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise NotEnoughMemoryError(
            "The GPU ran out of memory while starting. Free some, or lower max_num_tokens, max_batch_size or "
            "kv_cache_config's free_gpu_memory_fraction."
        ) from None
