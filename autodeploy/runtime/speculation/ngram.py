"""Drafts by lookup: what followed the last time that the sequence's latest tokens occurred in it."""

import numpy as np

from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.speculation.drafter import Drafter

_PRIORS = {2: 0.3, 3: 0.45, 4: 0.55, 6: 0.65, 8: 0.8, 16: 0.92}  # by the tokens that match
_SIZES = tuple(_PRIORS)
_FIRST_CODE, _CODE_MASK = 0x10000, 0xFFFFF  # the characters past the surrogates


def find_match(tokens: np.ndarray) -> tuple[int, int]:
    """Where the latest earlier occurrence of the longest ending of int32 `tokens` ends, and its size. (0, 0): none."""
    text = ((tokens & _CODE_MASK) + _FIRST_CODE).astype("<i4", copy=False).tobytes().decode("utf-32-le")
    found = (0, 0)
    for size in _SIZES:
        if (start := text.rfind(text[-size:], 0, found[0] or len(text) - 1)) < 0:
            break
        found = (start + size, size)
    return found


class NGram(Drafter):
    priors = tuple(_PRIORS.values())

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ends = np.empty(0, np.int64)

    def offer(self, rows: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Each draft that is accepted makes the match one token longer."""
        tokens, known = self._scheduler.tokens, self._scheduler.known
        self._ends, sizes = np.array([find_match(tokens[row, : known[row]]) for row in rows.tolist()]).T
        return depth * (sizes > 0), np.searchsorted(_SIZES[1:], sizes[:, None] + np.arange(depth), "right")

    def draft(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy that reaches the sequence's end goes on into its own drafts, and so repeats."""
        ends = self._ends[:, None]
        places = ends + np.arange(counts.max()) % (self._scheduler.known[rows, None] - ends)
        return counts, self._scheduler.tokens[rows[:, None], places]
