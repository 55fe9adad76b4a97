"""Each row's page tables, one per cache group: growth, windows and prefix reuse."""

import hashlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodeploy.custom_ops.cross import CROSS
from autodeploy.custom_ops.step import SCRATCH_PAGE, CacheLayout
from autodeploy.runtime.config import Limits
from autodeploy.runtime.pages import PagePool


def sparse_table(*shape: int) -> np.ndarray:
    """int32 zeros that take memory only where they are written. NumPy's own would ask for huge pages."""
    return np.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape))), np.int32).reshape(shape)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(start, start + count)` for each pair, joined."""
    ends = counts.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + (starts - ends + counts).repeat(counts)


@dataclass(frozen=True)
class Paging:
    """How many pages sequences take."""

    page_size: int
    windows: Sequence[int | None]
    """Of each cache group that holds the sequence's own tokens."""
    max_num_tokens: int
    state_pages: int = 0
    """For the recurrent state of one sequence."""
    switch: int = 0
    restarts: bool = False
    """As in `CacheLayout`."""
    cross_groups: int = 0
    """The groups after those of `windows`, which hold an encoder's results. `SourcePages` has their pages."""
    max_encoder_len: int = 0

    @staticmethod
    def of(layout: CacheLayout, limits: Limits) -> "Paging":
        rest = (layout.state_pages(limits.page_size), layout.switch, layout.restarts)
        own, cross = [window for window in layout.windows if window != CROSS], layout.windows.count(CROSS)
        return Paging(limits.page_size, own, limits.max_num_tokens, *rest, cross, limits.max_encoder_len)

    def table_shape(self, num_rows: int, max_seq_len: int) -> tuple[int, int, int]:
        """Of `Step.page_table`."""
        width = max(self.pages_per_group(max_seq_len) if self.windows else 0, self.state_pages)
        width = max(width, 1 + self.pages_per_group(self.max_encoder_len))
        return len(self.windows) + self.cross_groups + bool(self.switch) + bool(self.state_pages), num_rows, width

    def source_pages(self, length: int) -> int:
        return self.cross_groups * self.pages_per_group(length)

    def pages_per_group(self, length: Any) -> Any:
        return (length + (self.page_size - 1)) // self.page_size

    def peak_pages(self, length: Any) -> Any:
        """The most pages held at once on the way to `length` cached tokens. Takes an int or an array."""
        whole = self.pages_per_group(length)
        spans = (None if window is None else window + self.max_num_tokens for window in self.windows)
        groups = (whole if span is None else np.minimum(whole, self.pages_per_group(span) + 1) for span in spans)
        return sum(groups, self.state_pages)


class PageTables:
    """Row r holds `table[g, r, first[g, r] : end[r]]` in group g, and its state's pages while `end[r]` is not 0.

    Recurrent state is known only at a sequence's end, so a model that has any reuses no prefix.
    """

    def __init__(self, paging: Paging, num_pages: int, num_rows: int, max_seq_len: int, reuse: bool) -> None:
        self.paging, self.pool, self.reuses = paging, PagePool(num_pages), reuse and not paging.state_pages
        self._groups = len(paging.windows)
        self._windowed = [(group, window) for group, window in enumerate(paging.windows) if window is not None]
        self.table = sparse_table(*paging.table_shape(num_rows, max_seq_len))
        self.first = np.zeros((self._groups, num_rows), np.int64)
        self.end = np.zeros(num_rows, np.int64)
        self._digests: list[list[bytes]] = [[] for _ in range(num_rows)]
        self._seeds = [b""] * num_rows
        self._num_named = [0] * num_rows
        self._changed: list[np.ndarray] = []

    def held(self, rows: Any) -> Any:
        state = self.paging.state_pages * (self.end[rows] > 0)
        return self._groups * self.end[rows] - self.first[:, rows].sum(0) + state

    def grow(self, rows: np.ndarray, lengths: np.ndarray) -> bool:
        """Give each row room for its length, or change nothing if the pool cannot. Drafts can leave it with more."""
        ends = self.end[rows]
        if not len(short := (lengths > ends * self.paging.page_size).nonzero()[0]):
            return True
        rows, ends, needed = rows[short], ends[short], self.paging.pages_per_group(lengths[short])
        extra, state_pages = needed - ends, self.paging.state_pages
        count, starting = int(extra.sum()), rows[ends == 0] if state_pages else rows[:0]
        if count * self._groups + len(starting) * state_pages > self.pool.available:
            return False
        if len(starting):
            columns = np.tile(np.arange(state_pages), len(starting))
            self._place(starting.repeat(state_pages), columns, self.pool.take(len(columns)), [-1])
        self._place(rows.repeat(extra), ranges(ends, extra), self.pool.take(count * self._groups))
        self.end[rows] = needed
        return True

    def slide(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Give back the pages that a query at each row's position, or later, cannot see."""
        for group, window in self._windowed:
            excess = (positions - (window - 1)) // self.paging.page_size - self.first[group][rows]
            if len(behind := np.flatnonzero(excess > 0)):
                moved, counts = rows[behind], excess[behind]
                self.pool.release(self.table[group, moved.repeat(counts), ranges(self.first[group, moved], counts)])
                self.first[group, moved] += counts

    def clear(self, row: int) -> None:
        for group in range(self._groups):
            self.pool.release(self.table[group, row, self.first[group, row] : self.end[row]])
        if self.paging.state_pages and self.end[row]:
            self.pool.release(self.table[-1, row, : self.paging.state_pages])
        self.first[:, row] = self.end[row] = self._num_named[row] = 0
        self._digests[row] = []

    def changes(self, unsent: np.ndarray | None = None) -> np.ndarray | None:
        """Flat indices into the table, over their new values, since the last call. `unsent` is that call's result."""
        if not self._changed:
            return unsent
        if unsent is not None:
            self._changed.append(unsent[0])
        indices, self._changed = np.concatenate(self._changed), []
        return np.array((indices, self.table.take(indices)))

    def begin(self, row: int, length: int) -> None:
        """Give an empty row the length that its angles follow. Only rows with the same angles share pages."""
        if switch := self.paging.switch:
            self._place(row, np.zeros(1, np.int64), np.array([length]), [self._groups])
            angles = min(length, switch + 1) if self.paging.restarts else length
            self._seeds[row] = hashlib.sha256(angles.to_bytes(8)).digest() if length > switch else b""

    def point_at_source(self, row: int, key: bytes, length: int, pages: np.ndarray) -> None:
        """Give an empty row its encoder's results. Only rows with the same `key` share a prefix."""
        entries = np.insert(pages, 0, length, axis=1)
        self._place(row, np.arange(entries.shape[1]), entries, slice(self._groups, self._groups + len(pages)))
        self._seeds[row] = key

    def outgrown(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Which rows must be computed again, with other angles, to reach their lengths."""
        return (lengths > self.paging.switch) & (self.table[self._groups, rows, 0] <= self.paging.switch)

    def adopt_prefix(self, row: int, tokens: np.ndarray) -> int:
        """Start an empty row with the cached pages of the longest prefix of `tokens`. Returns that length."""
        size = self.paging.page_size
        if not self.reuses or len(tokens) < size:
            return 0
        count = len(self._hash(row, tokens))
        found = np.array([self.pool.find(self._keys(row, group, 0, count)) for group in range(self._groups)])
        if not found.any():
            return 0
        lengths = np.arange(count + 1)
        firsts = np.zeros((self._groups, count + 1), np.int64)
        for group, window in self._windowed:
            firsts[group] = np.maximum((lengths * size - window + 1) // size, 0)
        missing = np.pad((found == SCRATCH_PAGE).cumsum(1), ((0, 0), (1, 0)))
        end = int(lengths[(missing == np.take_along_axis(missing, firsts, 1)).all(0)][-1])
        self._place(row, np.arange(end), found[:, :end])
        self.first[:, row], self.end[row], self._num_named[row] = firsts[:, end], end, end
        for group in range(self._groups):
            self.pool.share(found[group, firsts[group, end] : end])
        return end * size

    def publish(self, row: int, tokens: np.ndarray) -> None:
        """Let others find the row's full pages, which hold `tokens` or will before any later step runs."""
        end = len(tokens) // self.paging.page_size
        if not self.reuses or end <= self._num_named[row]:
            return
        self._hash(row, tokens)
        for group in range(self._groups):
            start = min(max(int(self._num_named[row]), int(self.first[group, row])), end)
            self.pool.name(self.table[group, row, start:end].tolist(), self._keys(row, group, start, end))
        self._num_named[row] = end

    def _place(self, rows: Any, columns: np.ndarray, pages: np.ndarray, groups: Any = None) -> None:
        """In `groups`, which default to those of attention."""
        groups = slice(self._groups) if groups is None else groups
        count, num_rows, width = self.table.shape
        indices = (np.arange(count)[groups, None] * (num_rows * width) + (rows * width + columns)).reshape(-1)
        self.table.reshape(-1)[indices] = pages.reshape(-1)
        self._changed.append(indices)

    def _hash(self, row: int, tokens: np.ndarray) -> list[bytes]:
        """Extend the row's chain, in which each digest covers a page and all before it."""
        digests, data, step = self._digests[row], tokens.data.cast("B"), self.paging.page_size * tokens.itemsize
        for start in range(len(digests) * step, len(data) - step + 1, step):
            before = digests[-1] if digests else self._seeds[row]
            digests.append(hashlib.sha256(before + data[start : start + step]).digest())
        return digests

    def _keys(self, row: int, group: int, start: int, end: int) -> list[bytes]:
        digests = self._digests[row][start:end]
        return [digest + group.to_bytes(2) for digest in digests] if group else digests
