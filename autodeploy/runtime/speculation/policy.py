"""How many tokens are worth drafting. It reads no clock, so a request that runs alone always takes the same steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_PRIOR_TRIALS = 4  # what a prior counts for
_MEMORY_TRIALS = 32
_MEMORY_TOKENS = 256  # also without trials a record fades, and so a sequence that has backed off tries again
_LEAST_GAIN = 1.03  # the estimates are rough


class StepCost(NamedTuple):
    """An estimate of a model's step, by its number of tokens."""

    fixed_s: float
    token_s: float
    experts_s: float = 0.0
    """To read every expert."""
    expert_share: float = 0.0
    """Of the experts, that one token chooses."""

    def seconds(self, tokens: Any) -> Any:
        return self.fixed_s + self.token_s * tokens + self.experts_s * (1 - (1 - self.expert_share) ** tokens)


class Costs(NamedTuple):
    target: StepCost
    verifying_s: float = 0.0
    """What a step with drafts costs beyond its tokens."""
    draft: StepCost = StepCost(0.0, 0.0)


def worthwhile_counts(chances: np.ndarray, room: int, costs: Costs) -> np.ndarray | None:
    """For each sequence of a step, the drafts that give the most tokens a second, at most `room` in all. None: none do.

    `chances[i, j]` is that of sequence i's draft j being accepted, if those before it are.
    """
    size, depth = chances.shape
    gains = chances.cumprod(1).reshape(-1)
    order = np.argsort(-gains, kind="stable")[: min(room, int(np.count_nonzero(gains)))]
    if not len(order):
        return None
    drafts, draft_steps = np.arange(1, len(order) + 1), np.maximum.accumulate(order % depth + 1)
    seconds = costs.target.seconds(size + drafts) + draft_steps * costs.draft.seconds(drafts / draft_steps)
    rates = (size + gains[order].cumsum()) / (seconds + costs.verifying_s)
    best = int(rates.argmax())
    if rates[best] < _LEAST_GAIN * size / costs.target.seconds(size):
        return None
    return np.bincount(order[: best + 1] // depth, minlength=size)


class Record:
    """How each row's recent drafts fared. A drafter sorts its drafts into levels, and has a prior chance for each."""

    def __init__(self, num_rows: int, priors: Sequence[float]) -> None:
        self._prior_hits = _PRIOR_TRIALS * np.array(priors)
        self._counts = np.zeros((num_rows, 2, len(priors)))  # hits, trials
        self._lengths, self._tickets = np.zeros((2, num_rows), np.int64)

    def advance(self, rows: np.ndarray, tickets: np.ndarray, lengths: np.ndarray) -> None:
        """Fade the records by the tokens since the last call, and erase those of rows with a new sequence."""
        since = np.where(self._tickets[rows] == tickets, lengths - self._lengths[rows], np.inf)
        self._counts[rows] *= np.exp(-since / _MEMORY_TOKENS)[:, None, None]
        self._lengths[rows], self._tickets[rows] = lengths, tickets

    def chances(self, rows: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """For drafts of the (rows, depth) `levels`."""
        counts = self._counts[rows]
        return ((counts[:, 0] + self._prior_hits) / (counts[:, 1] + _PRIOR_TRIALS))[
            np.arange(len(rows))[:, None], levels
        ]

    def add(self, rows: np.ndarray, levels: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        """The drafts after a rejected one were never tried."""
        ends = np.stack((accepted, np.minimum(accepted + 1, drafted)), 1)
        counted = np.arange(levels.shape[1]) < ends[:, :, None]
        new = counted.astype(float) @ (levels[:, :, None] == np.arange(len(self._prior_hits)))
        self._counts[rows] = self._counts[rows] * np.exp(-new[:, 1:] / _MEMORY_TRIALS) + new
