"""An engine's own process group. torch's default group is left to the user, and two engines can share a process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from autodeploy.custom_ops.collectives import Group

_ABORT_S = 5.0
# By default, torch ends the whole process when a collective fails. The engine fails its requests instead.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def file_store(folder: Any) -> dist.Store:
    """A meeting place on one machine, which opens no port."""
    return dist.FileStore(os.path.join(folder, "store"), -1)


class TorchGroup(Group):
    """Over gloo or NCCL. With NCCL, every call is on the current stream, so a CUDA graph can capture it."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        name: str,
        backend: str,
        device: torch.device,
        address: str,
        timeout_s: float,
        join_timeout_s: float,
    ) -> None:
        """Returns once all ranks are connected. `address` is where this one listens, and `name` is unique."""
        self.rank, self.size, self.name, self._is_nccl = rank, size, name, backend == "nccl"
        self._store, self._registered, self._is_aborted = dist.PrefixStore(name, store), None, False
        self._store.set_timeout(timedelta(seconds=join_timeout_s))
        place = (self._store, rank, size, timedelta(seconds=join_timeout_s), address)
        self._backend: Any = _nccl(*place, device) if self._is_nccl else _gloo(*place)
        self._sum, self._gather, self._send = c10d.AllreduceOptions(), c10d.AllgatherOptions(), c10d.BroadcastOptions()
        for options in (self._sum, self._gather, self._send):
            options.asyncOp, options.timeout = False, timedelta(seconds=timeout_s)  # type: ignore[attr-defined]
        self._backend._set_default_timeout(timedelta(seconds=timeout_s))

    def all_reduce(self, x: Tensor) -> Tensor:
        own = self._reachable(x)
        _finish(self._backend.allreduce([own], self._sum))
        return own.to(x.device)

    def stack(self, x: Tensor) -> Tensor:
        own = self._reachable(x)
        out = own.new_empty((self.size, *x.shape))
        _finish(self._backend._allgather_base(out.view(-1), own.view(-1), self._gather))
        return out.to(x.device)

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's `x`. The others' may be overwritten."""
        own = self._reachable(x)
        _finish(self._backend.broadcast([own], self._send))
        return own.to(x.device)

    def barrier(self, device: torch.device) -> None:
        self.all_reduce(torch.zeros(1, device=device)).item()

    def _reachable(self, x: Tensor) -> Tensor:
        return x.contiguous() if self._is_nccl else x.cpu().contiguous()

    def register(self, device: torch.device) -> None:
        """Make the group known to torch by its name, which is how symmetric memory finds it."""
        group: Any = dist.ProcessGroup(self._store, self.rank, self.size)
        kind = group.BackendType.NCCL if self._is_nccl else group.BackendType.GLOO
        group._set_default_backend(kind)
        group._register_backend(torch.device(device.type), kind, self._backend)
        group._set_group_name(self.name)
        c10d._register_process_group(self.name, group)  # type: ignore[arg-type]
        self._registered = group

    def check(self) -> None:
        """When an NCCL collective fails, its kernel still ends, with a partial result. Only this tells."""
        if self._is_nccl and (error := self._backend.get_error()) != c10d.ErrorType.SUCCESS:
            raise RuntimeError(f"an NCCL collective failed ({error.name}). NCCL_DEBUG=WARN shows why.")

    def abort(self) -> None:
        """End any collective that waits on the device. gloo's end when the other ranks' sockets close."""
        backend, was_aborted, self._is_aborted = self._backend, self._is_aborted, True
        if self._is_nccl and not was_aborted:
            # In a thread, since NCCL then waits for every CUDA graph that captured it to be freed.
            thread = threading.Thread(target=backend.abort, name="autodeploy-abort", daemon=True)
            thread.start()
            thread.join(_ABORT_S)

    def close(self) -> None:
        self.abort()
        if self._registered is not None:
            with suppress(RuntimeError):
                c10d._unregister_process_group(self.name)  # type: ignore[arg-type]
        self._backend = self._registered = None


def _finish(work: Any) -> None:
    if work is not None:
        work.wait()


def _gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    chosen = interface and not _is_local(address)
    options._devices = [gloo.create_device(interface=interface) if chosen else gloo.create_device(hostname=address)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def _nccl(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str, device: torch.device) -> Any:
    options: Any = c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment(_NCCL_SETTINGS | ({"NCCL_SOCKET_IFNAME": "lo"} if _is_local(address) else {})):
        backend = c10d.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(device)
    return backend


def _is_local(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """For libraries that take these settings in no other way."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
