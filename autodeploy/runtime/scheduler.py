"""Decides what each step computes. State lives in arrays with one fixed row per running sequence."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autodeploy.custom_ops.step import SCRATCH_ROW
from autodeploy.runtime.config import Limits
from autodeploy.runtime.request import Completion, Request
from autodeploy.runtime.sources import SourcePages
from autodeploy.runtime.tables import PageTables, ranges, sparse_table

_RESERVED_GROWTH = 128  # tokens that each running sequence can add before an admission may cost a preemption
_WORTH_WAITING = 64  # tokens that another sequence is about to cache, for which one with its prompt starts a step later


class Sequence(NamedTuple):
    request: Request
    completion: Completion

    @property
    def unscored(self) -> range:
        """The positions whose logits must score the next prompt token."""
        request = self.request
        if request.params.prompt_logprobs is None or self.completion.index:
            return range(0)
        return range(len(request.prompt_logprobs) - 1, len(request.prompt) - 1)


@dataclass(slots=True)
class Batch:
    """One step. Tokens are in the order of `Step`. Each pick is a token whose logits are wanted."""

    sources: np.ndarray
    """A token's id, or `vocab_size + row` for one that is still on the device."""
    positions: np.ndarray
    rows: np.ndarray
    num_singles: int
    chunks: np.ndarray | None
    """The token count of each sequence after the singles."""
    picks: np.ndarray
    """Those that yield a new token, and then those that score a prompt token."""
    pick_rows: np.ndarray
    pick_positions: np.ndarray
    pick_tickets: np.ndarray
    targets: np.ndarray | None = None
    """The prompt tokens that the last picks score."""
    admitted: list[int] = field(default_factory=list)
    page_changes: np.ndarray | None = None

    @property
    def num_sampled(self) -> int:
        return len(self.picks) - (0 if self.targets is None else len(self.targets))


class Scheduler:
    """Running sequences go first, oldest first, within one token budget. Out of pages, the newest starts again.

    A step is planned before the previous one's tokens are known: `length` counts such a token, and `known` does not.
    A row's ticket changes when it is vacated, which voids any result that is still on its way.
    """

    def __init__(self, limits: Limits, tables: PageTables, vocab_size: int) -> None:
        self._limits, self.tables, self._vocab_size = limits, tables, vocab_size
        self.sources = SourcePages(tables, limits.max_encoder_tokens)
        num_rows = limits.max_batch_size + 1
        self.waiting: deque[Sequence] = deque()
        self.num_waiting = 0
        self.sequences: dict[int, Sequence] = {}
        """By row, oldest first."""
        self._rows: dict[Completion, int] = {}
        self._free_rows = list(range(num_rows - 1, SCRATCH_ROW, -1))
        self._running: np.ndarray | None = None
        self._scoring: dict[int, range] = {}
        self._admitted: dict[int, None] = {}
        self.tokens = sparse_table(num_rows, limits.max_seq_len + 1)
        self.cached, self.known, self.length, self.limit, self.ticket = np.zeros((5, num_rows), np.int64)
        self.preemptions = self.prompt_tokens = self.prefix_hit_tokens = 0

    def add(self, request: Request) -> None:
        self.waiting.extend(Sequence(request, completion) for completion in request.completions)
        self.num_waiting += len(request.completions)

    def remove(self, completion: Completion) -> None:
        """Forget an unfinished sequence. The caller gives it a finish reason, by which the queue skips it."""
        if completion in self._rows:
            self._vacate(self._rows[completion])
            return
        self.num_waiting -= 1
        if not self.num_waiting:
            self.waiting.clear()

    def flush(self, row: int) -> None:
        """Append to the row's completion the tokens that it has not been given."""
        request, completion = self.sequences[row]
        completion.tokens += self.tokens[row, len(request.prompt) + len(completion.tokens) : self.known[row]].tolist()

    def record(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Take one new token for each row. Returns which rows are now at their limit."""
        known = self.known[rows]
        self.tokens[rows, known] = tokens
        self.known[rows] = known = known + 1
        return known == self.limit[rows]

    def record_drafts(self, rows: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Take the first `counts` of each row's line of `tokens`: accepted drafts, which the same step has cached."""
        lines, offsets = np.nonzero(np.arange(tokens.shape[1]) < counts[:, None])
        self.tokens[rows[lines], self.known[rows[lines]] + offsets] = tokens[lines, offsets]
        for lengths in (self.known, self.cached, self.length):
            lengths[rows] += counts

    def schedule(self) -> Batch | None:
        """The next step. None when there is nothing to do until the step in flight has been recorded."""
        if self.tables.paging.restarts:
            self._restart_outgrown()
        rows = self._unfinished()
        self.tables.slide(rows, self.cached[rows])
        if self.num_waiting and self._free_rows:
            self._admit(rows)
            rows = self._unfinished()
        if self.tables.paging.restarts:
            rows = rows[~self.tables.outgrown(rows, self.length[rows])]  # these wait for the token in flight
        while len(rows):
            planned, counts, num_singles = self._share_budget(rows)
            starts = self.cached[planned]
            if self.tables.grow(planned, starts + counts):
                return self._commit(planned, starts, counts, num_singles)
            if len(rows) < len(self.sequences):
                return None  # some are only waiting for their last token, and will then free their pages
            self.preemptions += 1
            self._requeue(int(rows[-1]))
            rows = rows[:-1]
        return None

    def _unfinished(self) -> np.ndarray:
        if self._running is None:
            self._running = np.fromiter(self.sequences, np.int64, len(self.sequences))
        return self._running[self.length[self._running] < self.limit[self._running]]

    def _restart_outgrown(self) -> None:
        rows = self._unfinished()
        ready = self.tables.outgrown(rows, self.length[rows]) & (self.known[rows] == self.length[rows])
        for row in rows[ready][::-1].tolist():
            self._requeue(row)

    def _admit(self, rows: np.ndarray) -> None:
        tables, peak_pages = self.tables, self.tables.paging.peak_pages
        budget = self._limits.max_num_tokens - int((self.length[rows] - self.cached[rows]).sum())
        if budget <= 0:
            return
        horizon = np.minimum(self.length[rows] + _RESERVED_GROWTH, self.limit[rows] - 1)
        promised = int(np.maximum(peak_pages(horizon) - tables.held(rows), 0).sum())
        reading = self._prompts_being_read(rows[self.length[rows] - self.cached[rows] > _WORTH_WAITING].tolist())
        later: list[Sequence] = []  # their rows and pages are set aside, so that no other takes their place
        while min(self.num_waiting, len(self._free_rows)) > len(later) and budget > 0:
            request, completion = self.waiting[0]
            if completion.finish_reason:
                self.waiting.popleft()
                continue
            length = len(request.prompt) + len(completion.tokens)
            needed = peak_pages(min(length + _RESERVED_GROWTH, request.max_length - 1))
            if needed > tables.pool.available - promised:
                break
            if request.source and not self.sources.fits(request.source, tables.pool.available - promised - needed):
                break
            if reading and _identity(request) in reading and not self.waiting[0].unscored:
                later.append(self.waiting.popleft())
                promised += needed
                continue
            row = self._seat(self.waiting.popleft(), length)
            budget -= length - int(self.cached[row])
            promised += max(needed - tables.held(row), 0) if self.cached[row] else needed
            reading |= self._prompts_being_read([row])
        self.waiting.extendleft(reversed(later))

    def _prompts_being_read(self, rows: list[int]) -> set[bytes]:
        """Those that `rows` have yet to put enough of into pages that can be shared."""
        size, found = self.tables.paging.page_size, set()
        for row in rows if self.tables.reuses else ():
            request = self.sequences[row].request
            if (len(request.prompt) - 1) // size * size - self.cached[row] >= _WORTH_WAITING:
                found.add(_identity(request))
        return found

    def _seat(self, sequence: Sequence, length: int) -> int:
        request, completion = sequence
        row = self._rows[completion] = self._free_rows.pop()
        self.sequences[row], self._running, self._admitted[row] = sequence, None, None
        self.num_waiting -= 1
        self.tokens[row, : len(request.prompt)] = request.prompt
        if completion.tokens:
            self.tokens[row, len(request.prompt) : length] = completion.tokens
        reusable = length - 1  # the last token must run, for its logits
        if unscored := sequence.unscored:
            self._scoring[row], reusable = unscored, unscored.start
        self.tables.begin(row, length if self.tables.paging.restarts else len(request.prompt))
        if request.source:
            self.sources.attach(row, request.source)
        hit = self.cached[row] = self.tables.adopt_prefix(row, self.tokens[row, :reusable])
        self.known[row] = self.length[row] = length
        self.limit[row] = request.max_length
        if request.cached_tokens is None:
            request.cached_tokens = hit
            self.prompt_tokens += length
            self.prefix_hit_tokens += hit
        return row

    def _vacate(self, row: int) -> None:
        self.flush(row)
        self.tables.publish(row, self.tokens[row, : min(self.cached[row], self.known[row])])
        self.tables.clear(row)
        self.sources.detach(row)
        del self._rows[self.sequences.pop(row).completion]
        self._scoring.pop(row, None)
        self._admitted.pop(row, None)
        self._free_rows.append(row)
        self.ticket[row] += 1
        self._running = None

    def _requeue(self, row: int) -> None:
        self.waiting.appendleft(self.sequences[row])
        self.num_waiting += 1
        self._vacate(row)

    def _share_budget(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """The rows that run, singles first, and how many tokens each gets."""
        budget = self._limits.max_num_tokens
        counts = self.length[rows] - self.cached[rows]
        num_singles = int(np.count_nonzero(counts == 1))
        if num_singles == len(rows):
            return rows[:budget], counts[:budget], min(num_singles, budget)
        order = np.argsort(counts > 1, kind="stable")[:budget]
        rows, counts = rows[order], counts[order]
        spare = self._limits.max_logit_rows - len(rows)
        for index in np.flatnonzero(np.isin(rows, list(self._scoring))) if self._scoring else ():
            counts[index] = min(counts[index], spare + 1)
            spare -= counts[index] - 1
        counts = np.minimum(counts, budget - counts.cumsum() + counts)
        return rows[counts > 0], counts[counts > 0], min(num_singles, budget)

    def _commit(self, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, num_singles: int) -> Batch:
        ends = self.cached[rows] = starts + counts
        if num_singles == len(rows):
            token_rows, positions, chunks, picks, pick_rows = rows, starts, None, np.arange(len(rows)), rows
        else:
            token_rows, positions, chunks = rows.repeat(counts), ranges(starts, counts), counts[num_singles:]
            complete = ends == self.length[rows]
            picks, pick_rows = counts.cumsum()[complete] - 1, rows[complete]
            for row, end in zip(rows[num_singles:].tolist(), ends[num_singles:].tolist(), strict=True):
                self.tables.publish(row, self.tokens[row, :end])
        self.length[pick_rows] += 1
        sources = token_rows + self._vocab_size
        if len(on_host := (positions < self.known[token_rows]).nonzero()[0]):  # each row read is a miss in the TLB
            sources[on_host] = self.tokens[token_rows[on_host], positions[on_host]]

        targets = None
        if self._scoring and len(scoring := self._scoring_picks(token_rows, positions)):
            targets = self.tokens[token_rows[scoring], positions[scoring] + 1]
            picks = np.concatenate((picks, scoring))
            pick_rows = token_rows[picks]
        admitted, self._admitted = list(self._admitted), {}
        picked = (picks, pick_rows, positions[picks], self.ticket[pick_rows], targets)
        return Batch(sources, positions, token_rows, num_singles, chunks, *picked, admitted, self.tables.changes())

    def _scoring_picks(self, token_rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        first, end = np.zeros((2, len(self.cached)), np.int64)
        for row, unscored in list(self._scoring.items()):
            first[row], end[row] = unscored.start, unscored.stop
            if self.cached[row] >= unscored.stop:
                del self._scoring[row]
        return np.flatnonzero((first[token_rows] <= positions) & (positions < end[token_rows]))


def _identity(request: Request) -> bytes:
    return (request.source.key if request.source else b"") + request.prompt.tobytes()
