"""Drafts from a smaller model. It has a cache of its own, and reads a sequence only when it is to draft for it."""

import time

import numpy as np

from autodeploy.custom_ops.step import SCRATCH_ROW
from autodeploy.runtime.config import Limits
from autodeploy.runtime.params import SamplingParams
from autodeploy.runtime.request import Completion, Request
from autodeploy.runtime.runner import Launched, Runner
from autodeploy.runtime.scheduler import Batch, Scheduler, Sequence
from autodeploy.runtime.speculation.drafter import Drafter, batch_of
from autodeploy.runtime.speculation.policy import Costs
from autodeploy.runtime.tables import PageTables, ranges

_SHARED_PARAMS = ("temperature", "top_k", "top_p", "min_p", "logit_bias")
_READING_SHARE = 0.25  # of the time that a sequence has left: the most that catching up with it may take


class DraftModel(Drafter):
    """A seat is a row of the draft's own tables. There is one for each sequence of the largest batch that it serves."""

    priors = (0.9,)  # hopeful, since only trying can tell

    def __init__(
        self, runner: Runner, tables: PageTables, limits: Limits, vocab_size: int, scheduler: Scheduler, costs: Costs
    ) -> None:
        self._runner, self._tables, self._limits, self._vocab_size = runner, tables, limits, vocab_size
        self._scheduler = scheduler
        self._affordable = _READING_SHARE * costs.target.seconds(1) / (costs.draft.token_s or 1e-30)
        self._seats, self._tickets = np.zeros((2, len(scheduler.ticket)), np.int64)  # by row; the scratch row is none
        self._cached = np.zeros(limits.max_batch_size + 1, np.int64)  # by seat
        self._free = list(range(limits.max_batch_size, SCRATCH_ROW, -1))

    def offer(self, rows: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        scheduler, known = self._scheduler, self._scheduler.known[rows]
        behind = known - self._cached[self._seats[rows]] * (self._tickets[rows] == scheduler.ticket[rows])
        worthwhile = behind <= 2 + self._affordable * (scheduler.limit[rows] - known)
        return np.maximum(self._limits.max_seq_len - known, 0) * worthwhile, np.zeros((len(rows), depth), np.int64)

    def draft(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row that is more than a step behind only reads on. Between steps, tokens stay on the device."""
        drafted, tokens = np.zeros_like(counts), np.zeros((len(rows), counts.max()), np.int64)
        self.waited_s = 0.0
        with self._runner.on_device():
            self._seat(rows[counts > 0])
            lines, reads = self._make_room(rows, counts)
            if not len(lines):
                return drafted, tokens
            seats, known = self._seats[rows], self._scheduler.known[rows]
            in_flight = self._runner.launch(self._read(rows[lines], reads))
            lines = lines[self._cached[seats[lines]] == known[lines]]
            drafted[lines] = counts[lines]
            for index in range(1, drafted.max(initial=1) + 1):
                launched, going = in_flight, lines[drafted[lines] > index]
                if len(going):
                    step = (seats[going], known[going] + index - 1, np.ones_like(going))
                    in_flight = self._runner.launch(batch_of(*step, self._vocab_size + step[0], np.arange(len(going))))
                tokens[lines, index - 1], lines = self._wait(launched), going
        return drafted, tokens

    def accept(self, rows: np.ndarray, drafted: np.ndarray, accepted: np.ndarray) -> None:
        """It has read all of its drafts but the last."""
        self._cached[self._seats[rows]] += np.minimum(accepted, drafted - 1)

    def _wait(self, launched: Launched) -> np.ndarray:
        started = time.monotonic()
        tokens = launched.wait()[0]
        self.waited_s += time.monotonic() - started
        return np.maximum(tokens, 0)  # where its logits are not finite, any token will do

    def _seat(self, rows: np.ndarray) -> None:
        scheduler, tables = self._scheduler, self._tables
        taken = np.flatnonzero(self._seats)
        stale = self._tickets[taken] != scheduler.ticket[taken]
        if tables.paging.restarts:
            stale |= tables.outgrown(self._seats[taken], scheduler.known[taken])
        for row in taken[stale].tolist():
            tables.clear(seat := int(self._seats[row]))
            self._free.append(seat)
            self._seats[row] = SCRATCH_ROW
        for row in rows[self._seats[rows] == SCRATCH_ROW].tolist():
            sequence, known, seat = scheduler.sequences[row], int(scheduler.known[row]), self._free.pop()
            self._seats[row], self._tickets[row] = seat, scheduler.ticket[row]
            tables.begin(seat, known if tables.paging.restarts else len(sequence.request.prompt))
            self._cached[seat] = tables.adopt_prefix(seat, scheduler.tokens[row, : known - 1])
            self._runner.sampler.seat([(seat, _with_plain_sampling(sequence))])

    def _make_room(self, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `rows` the budget and the pool allow, least behind first, and how many tokens each reads."""
        lines = np.flatnonzero(counts)
        behind = self._scheduler.known[rows] - self._cached[self._seats[rows]]
        lines = lines[np.argsort(behind[lines], kind="stable")]
        seats, behind = self._seats[rows[lines]], behind[lines]
        self._tables.slide(seats, self._cached[seats])
        reads = np.minimum(behind, self._limits.max_num_tokens - behind.cumsum() + behind)
        ends = self._cached[seats] + reads + (counts[lines] - 1) * (reads == behind)
        # One that the budget cuts to a single token would stand among the longer runs.
        fitting = int(np.count_nonzero(reads >= np.minimum(behind, min(2, self._limits.max_num_tokens))))
        while fitting and not self._tables.grow(seats[:fitting], ends[:fitting]):
            fitting -= 1
        return lines[:fitting], reads[:fitting]

    def _read(self, rows: np.ndarray, counts: np.ndarray) -> Batch:
        """The step that reads known tokens. It yields a first draft for the rows that it brings up to date."""
        scheduler, seats = self._scheduler, self._seats[rows]
        starts = self._cached[seats]
        ends = self._cached[seats] = starts + counts
        sources = np.minimum(scheduler.tokens[rows.repeat(counts), ranges(starts, counts)], self._vocab_size - 1)
        for row, seat, end in zip(rows.tolist(), seats.tolist(), ends.tolist(), strict=True):
            self._tables.publish(seat, scheduler.tokens[row, :end])
        batch = batch_of(seats, starts, counts, sources, counts.cumsum()[ends == scheduler.known[rows]] - 1)
        batch.page_changes = self._tables.changes()
        return batch


def _with_plain_sampling(sequence: Sequence) -> Sequence:
    """The draft draws with the target's own random numbers, so the closer their logits, the more often they agree.

    The output so far is left out, since it can hold tokens past the draft's vocabulary.
    """
    request, completion = sequence
    params = SamplingParams(**{name: getattr(request.params, name) for name in _SHARED_PARAMS})
    plain = Request(request.id, request.prompt, params, request.max_length)
    return Sequence(plain, Completion(completion.index, completion.seed))
