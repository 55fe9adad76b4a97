"""The runners of a leader and its workers. A step travels as one array of integers."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from autodeploy.distributed.crew import Crew
from autodeploy.distributed.groups import TorchGroup
from autodeploy.runtime.runner import Edit, Launched, Runner
from autodeploy.runtime.sampler import PLAIN, Stages
from autodeploy.runtime.scheduler import Batch

_NOTHING = np.empty(0, np.int64)
_HEADER = 9


class _Checked(NamedTuple):
    """A step's event, after which its tokens count only if its collectives succeeded."""

    event: Any
    crew: Crew
    group: TorchGroup

    def synchronize(self) -> None:
        with self.crew.blaming():
            if self.event is not None:
                self.event.synchronize()
            self.group.check()


class LeadingRunner(Runner):
    def __init__(self, crew: Crew, group: TorchGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._crew, self._group, self._numbers = crew, group, {PLAIN: 0}

    def launch(self, batch: Batch, edit: Edit | None = None) -> Launched:
        with self._crew.blaming():
            launched = super().launch(batch, edit)
        launched.done = _Checked(launched.done, self._crew, self._group)
        return launched

    def _share(self, batch: Batch, stages: Stages, edit: Edit | None) -> None:
        changes = None if batch.page_changes is None else batch.page_changes.reshape(-1)
        arrays = (batch.sources, batch.positions, batch.rows, batch.picks, batch.chunks, changes)
        number = self._numbers.setdefault(stages, len(self._numbers))
        header = [number, edit is not None, batch.num_singles, *(-1 if x is None else len(x) for x in arrays)]
        self._crew.tell(np.concatenate([header, *(x for x in arrays if x is not None)], dtype=np.int64))


class _NoSampler:
    """Stands in for the leader's sampler. Its stages still name the head's graphs, so that all ranks capture in the
    same step: NCCL may need every rank's help to capture."""

    stages: Hashable = PLAIN

    def describe(self, batch: Batch, draws: np.ndarray) -> Hashable:
        return self.stages

    def __call__(self, logits: Tensor, draws: Tensor, *unused: Any) -> tuple[Tensor, None]:
        return draws[:0, 0], None


class FollowingRunner(Runner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sampler: Any = _NoSampler()

    def repeat(self, message: bytes) -> Launched:
        """Launch the step that the leader sent."""
        numbers = np.frombuffer(bytearray(message), np.int64)
        number, edited, num_singles, *sizes = numbers[:_HEADER].tolist()
        arrays: list[Any] = []
        start = _HEADER
        for size in sizes:
            arrays.append(None if size < 0 else numbers[start : (start := start + size)])
        sources, positions, rows, picks, chunks, changes = arrays
        batch = Batch(sources, positions, rows, num_singles, chunks, picks, _NOTHING, _NOTHING, _NOTHING)
        batch.page_changes = None if changes is None else changes.reshape(2, -1)
        self.sampler.stages = number or PLAIN
        return self.launch(batch, (lambda logits, first: None) if edited else None)
