"""What every rank does to start, the leader included."""

import abc
import dataclasses
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from autodeploy.compile.cache import source_digest
from autodeploy.compile.kernels import Kernels, TritonKernels
from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops.collectives import COLLECTIVES, all_gather
from autodeploy.distributed.groups import TorchGroup
from autodeploy.distributed.kernels import GroupKernels
from autodeploy.errors import EngineError, OptionError
from autodeploy.options import Options
from autodeploy.runtime.config import Program
from autodeploy.startup import Peers
from autodeploy.weights.checkpoint import Checkpoint

_SAMPLED_TENSORS = 32
_SAMPLED_VALUES = 64
_POLL_S = 0.1
_MARGIN_S = 10.0  # the engine's own deadlines pass first, and explain more


class Rank(Peers, abc.ABC):
    def __init__(self, rank: int, local_size: int, store: Callable[[], dist.Store], name: str, address: str) -> None:
        self._rank, self._local_size, self._store, self._name, self._address = rank, local_size, store, name, address
        self._group: TorchGroup | None = None
        self._kernels: GroupKernels | None = None

    @abc.abstractmethod
    def smallest(self, number: int, awaited: str) -> int: ...

    def sharing(self, device: torch.device) -> int:
        return self._local_size if device.type == "cpu" else -(-self._local_size // torch.cuda.device_count())

    def connect(self, model: CompiledModel, kernels: Kernels, options: Options) -> Kernels:
        """The libraries wait in C++, where they see neither Ctrl-C nor a rank's failure, so they get a thread."""
        self.smallest(0, "start")
        joined: Future[GroupKernels] = Future()

        def join() -> None:
            try:
                with torch.cuda.device(options.device) if options.device.type == "cuda" else nullcontext():
                    joined.set_result(self._join(model, kernels, options))
            except BaseException as error:
                joined.set_exception(error)

        threading.Thread(target=join, name="autodeploy-join", daemon=True).start()
        timeout_s = options.rendezvous_timeout_s
        deadline = time.monotonic() + timeout_s
        while not wait([joined], _POLL_S).done:
            self.check()
            if time.monotonic() > deadline:
                raise EngineError(
                    f"The ranks did not connect over {options.distributed_backend} in {timeout_s:g} s. "
                    "Check the network between them, or raise rendezvous_timeout_s."
                )
        self._kernels = joined.result()
        return self._kernels

    def _join(self, model: CompiledModel, kernels: Kernels, options: Options) -> GroupKernels:
        group = self._group = TorchGroup(
            self._store(),
            self._rank,
            options.mesh.world_size,
            name=self._name,
            backend=options.distributed_backend,
            device=options.device,
            address=self._address,
            timeout_s=max(options.rendezvous_timeout_s, options.step_timeout_s) + _MARGIN_S,
            join_timeout_s=options.rendezvous_timeout_s + _MARGIN_S,
        )
        group.barrier(options.device)  # NCCL finishes connecting on first use, which no graph may capture
        if options.allreduce_strategy != "SYMM_MEM":
            return GroupKernels(kernels, group)
        from autodeploy.distributed.symmetric import SymmetricKernels

        assert isinstance(kernels, TritonKernels)
        sizes = (_widest_sum(model), model.info.dtype, options.max_num_tokens)
        return SymmetricKernels(kernels, group, options.device, *sizes)

    def with_leaders_tokens(self, program: Program) -> Program:
        """Only the leader's device has the tokens that were just sampled."""
        assert self._group is not None
        body, broadcast = program.body, self._group.broadcast
        return dataclasses.replace(program, body=lambda ids, *rest: body(broadcast(ids), *rest))

    def _abort(self) -> None:
        for part in filter(None, (self._kernels, self._group)):
            part.abort()  # type: ignore[attr-defined]

    def _disconnect(self) -> None:
        for part in filter(None, (self._kernels, self._group)):
            part.close()  # type: ignore[attr-defined]
        self._kernels = self._group = None


def _widest_sum(model: CompiledModel) -> int:
    sums = (node for node in (*model.body.nodes, *model.head.nodes) if node.target in COLLECTIVES)
    values: Any = (node if "spec" in node.meta else node.args[1] for node in sums if node.target is not all_gather)
    return max((x.meta["spec"].shape[-1] for x in values), default=1)


def device_of(options: Options, local_rank: int, local_size: int) -> torch.device:
    """A machine's ranks take consecutive GPUs, from the chosen one on. Over gloo they may share."""
    if options.device.type == "cpu":
        return options.device
    first, count = options.device.index, torch.cuda.device_count()
    if first + local_size > count and options.distributed_backend == "nccl":
        raise OptionError(
            f"{local_size} ranks from {options.device} on need {first + local_size} GPUs, and torch sees {count}. "
            "Use fewer ranks, or torchrun on several machines. To only try sharding, set distributed_backend='gloo'."
        )
    return torch.device("cuda", (first + local_rank) % count)


def sample_digest(checkpoint: Checkpoint) -> str:
    """Tells different checkpoints apart, by their names and shapes and a few of their values."""
    keys = sorted(checkpoint)
    digest = hashlib.sha256(repr([(key, tuple(checkpoint[key].shape)) for key in keys]).encode())
    for key in keys[:: len(keys) // _SAMPLED_TENSORS + 1]:
        digest.update(repr(checkpoint[key].reshape(-1)[:_SAMPLED_VALUES].tolist()).encode())
    return digest.hexdigest()


def software() -> str:
    """Ranks must agree on this: graphs and steps mean what this code takes them to mean."""
    digest = source_digest(("custom_ops", "custom_ops/triton", "compile", "distributed", "runtime", "weights"))
    return f"torch {torch.__version__.partition('+')[0]}, autodeploy source {digest.hex()[:8]}"
