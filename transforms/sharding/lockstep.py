"""Runs all ranks in one process, to try a sharded graph without workers."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from autodeploy.custom_ops.collectives import Group


class _Table:
    """Where the ranks meet. Only the one that holds `turn` runs, since tracing is not thread-safe."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Condition()
        self.offers: list[list[Tensor]] = [[] for _ in range(size)]
        self.ended = False
        self.errors: list[BaseException] = []


class _Seat(Group):
    def __init__(self, table: _Table, rank: int) -> None:
        self._table, self.rank, self.size = table, rank, len(table.offers)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.stack(x).sum(0)

    def stack(self, x: Tensor) -> Tensor:
        table, index = self._table, len(self._table.offers[self.rank])
        table.offers[self.rank].append(x)
        table.turn.notify_all()
        table.turn.wait_for(lambda: table.ended or min(map(len, table.offers)) > index)
        with suppress(IndexError):
            return torch.stack([offers[index] for offers in table.offers])
        raise RuntimeError(f"Rank {self.rank} waits in a collective that another rank never reached.")


def in_lockstep[Result](world_size: int, function: Callable[[int], Result]) -> list[Result]:
    """`function(rank)` for each rank, with the collectives that they call joined up. Raises the first error."""
    table = _Table(world_size)

    def run(rank: int) -> Result:
        with table.turn, _Seat(table, rank).active():
            try:
                return function(rank)
            except BaseException as error:
                table.errors.append(error)
                raise
            finally:
                table.ended = True
                table.turn.notify_all()

    with ThreadPoolExecutor(world_size, "autodeploy-rank") as pool:
        futures = [pool.submit(run, rank) for rank in range(world_size)]
    if table.errors:
        raise table.errors[0]
    return [future.result() for future in futures]
