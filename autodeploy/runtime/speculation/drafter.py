"""What a source of drafts must do, and the steps that carry them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from autodeploy.runtime.scheduler import Batch
from autodeploy.runtime.tables import ranges


class Drafter(ABC):
    """Rows are the scheduler's. A draft may be any token that the model can read: a bad one costs only time."""

    priors: Sequence[float]
    """For each level, the chance of a draft before its sequence has a record."""
    waited_s = 0.0
    """For a GPU, during the last `draft`."""

    @abstractmethod
    def offer(self, rows: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens it could draft after each row's known ones, and the (rows, depth) levels of those drafts."""

    @abstractmethod
    def draft(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the rows of the last offer: how many of `counts` it has drafted, and a line of tokens for each."""

    def accept(self, rows: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:  # noqa: B027
        """Hear how the last drafts fared."""


def batch_of(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, sources: np.ndarray, picks: np.ndarray) -> Batch:
    """A step with a run of `counts` tokens for each row. Those with one token come first."""
    token_rows, positions = rows.repeat(counts), ranges(starts, counts)
    num_singles = int(np.count_nonzero(counts == 1))
    chunks = counts[num_singles:] if num_singles < len(rows) else None
    picked = (picks, token_rows[picks], positions[picks], np.zeros_like(picks))
    return Batch(sources, positions, token_rows, num_singles, chunks, *picked)
