"""The pool of cache pages. A full page that nobody holds keeps its content, and can be found again by its key."""

from collections.abc import Iterable

import numpy as np

from autodeploy.custom_ops.step import SCRATCH_PAGE

_EVICTION_SHARE = 64  # finding the oldest pages costs a pass over the pool, so evict a share of it at once


class PagePool:
    def __init__(self, num_pages: int) -> None:
        """`num_pages` counts the scratch page, which is never handed out."""
        self.capacity = num_pages - 1
        self.holders = np.zeros(num_pages, np.int32)
        self._blank = np.arange(num_pages - 1, SCRATCH_PAGE, -1, dtype=np.int32)  # a stack
        self._num_blank = self.available = self.capacity
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._named = np.zeros(num_pages, bool)
        self._released_at = np.zeros(num_pages, np.int64)
        self._clock = 0

    def take(self, count: int) -> np.ndarray:
        assert count <= self.available
        if count > self._num_blank:
            self._evict(max(count - self._num_blank, self.capacity // _EVICTION_SHARE))
        self._num_blank -= count
        self.available -= count
        pages = self._blank[self._num_blank : self._num_blank + count][::-1].copy()
        self.holders[pages] = 1
        return pages

    def share(self, pages: np.ndarray) -> None:
        """Hold pages that `find` gave."""
        self.available -= int(np.count_nonzero(self.holders[pages] == 0))
        self.holders[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        """Give back one hold for each. Of those with a key, the last is evicted first: it is useless alone."""
        np.subtract.at(self.holders, pages, np.int32(1))
        free = pages[self.holders[pages] == 0]
        self._clock += len(free)
        self._released_at[free] = times = self._clock - np.arange(len(free))
        free = free[self._released_at[free] == times]  # once each, though several holders gave it back
        self.available += len(free)
        self._push(free[~self._named[free]])

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The page with each key, or the scratch page."""
        return [self._pages.get(key, SCRATCH_PAGE) for key in keys]

    def name(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        for page, key in zip(pages, keys, strict=True):
            if key not in self._pages:
                self._pages[key], self._keys[page], self._named[page] = page, key, True

    def _push(self, pages: np.ndarray) -> None:
        self._blank[self._num_blank : self._num_blank + len(pages)] = pages[::-1]
        self._num_blank += len(pages)

    def _evict(self, count: int) -> None:
        idle = np.flatnonzero(self._named & (self.holders == 0))
        if count < len(idle):
            idle = idle[np.argpartition(self._released_at[idle], count)[:count]]
        for page in idle.tolist():
            del self._pages[self._keys.pop(page)]
        self._named[idle] = False
        self._push(idle)
