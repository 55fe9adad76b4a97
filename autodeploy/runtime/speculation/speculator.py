"""Adds drafts to a decode step, and takes those that the model would have chosen itself.

The sampler's choice depends only on the logits, the seed and the position. So the step samples as usual after each
draft, and a draft stands if it equals the sample before it. The output is then that of an engine with no drafts.

The scheduler counts a draft only once it is accepted, so nothing is rolled back, and no page with a rejected one is
published. The slots of rejected drafts are written again before they are read.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from autodeploy.runtime.config import Limits
from autodeploy.runtime.delivery import Delivery
from autodeploy.runtime.outputs import acceptance_length
from autodeploy.runtime.scheduler import Batch, Scheduler, Sequence
from autodeploy.runtime.scripts import script_of
from autodeploy.runtime.speculation.drafter import Drafter, batch_of
from autodeploy.runtime.speculation.policy import Costs, Record, worthwhile_counts


@dataclass(slots=True)
class Tally:
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def figures(self) -> dict[str, Any]:
        counts = asdict(self)
        return counts | {"acceptance_length": acceptance_length(counts["drafts"], counts["accepted_tokens"])}


class _Drafts(NamedTuple):
    """Of the step that is running: a line for each of its sequences."""

    rows: np.ndarray
    counts: np.ndarray
    tokens: np.ndarray
    levels: np.ndarray


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler, limits: Limits, costs: Costs) -> None:
        self._drafter, self._scheduler, self._costs = drafter, scheduler, costs
        self._depth, self._max_batch_size = limits.max_draft_len, limits.max_drafting_batch_size
        self._max_tokens = limits.max_logit_rows
        self._record = Record(len(scheduler.ticket), drafter.priors)
        self._draftable = np.zeros(len(scheduler.ticket), bool)
        self._drafts: _Drafts | None = None
        self.tally = Tally()

    @property
    def is_verifying(self) -> bool:
        """Whether the last step has drafts. No other can be planned until it has been delivered."""
        return self._drafts is not None

    def seat(self, seated: list[tuple[int, Sequence]]) -> None:
        """Penalties, processors, grammars and scripts must see each token before the next is chosen."""
        for row, sequence in seated:
            request, params = sequence.request, sequence.request.params
            stateful = params.has_penalties or params.logits_processor or request.grammar or script_of(sequence)
            self._draftable[row] = not stateful

    def would_draft(self, in_flight: Batch) -> bool:
        """Whether the next step should wait for this one's tokens, to draft after them."""
        scheduler, sampled = self._scheduler, in_flight.num_sampled
        if not 0 < len(scheduler.sequences) <= self._max_batch_size:
            return False
        rows = in_flight.pick_rows[:sampled]
        rows = rows[scheduler.ticket[rows] == in_flight.pick_tickets[:sampled]]
        return len(rows) == len(scheduler.sequences) and self._plan(rows) is not None

    def extend(self, batch: Batch) -> Batch:
        """The step just scheduled, with drafts if they are worth their cost. No token may be in flight."""
        scheduler, rows = self._scheduler, batch.rows
        busy = len(scheduler.sequences) > self._max_batch_size or batch.chunks is not None or batch.targets is not None
        if busy or (plan := self._plan(rows)) is None:
            return batch
        counts, levels = plan
        if not scheduler.tables.grow(rows, batch.positions + 1 + counts):  # a draft is never worth a preemption
            return batch
        batch.page_changes = scheduler.tables.changes(batch.page_changes)
        counts, tokens = self._drafter.draft(rows, counts)
        if not counts.any():
            return batch
        order = np.argsort(counts, kind="stable")
        self._drafts = drafts = _Drafts(rows[order], counts[order], tokens[order], levels[order])
        runs = np.column_stack((batch.sources, tokens))[order]
        sources = runs[np.arange(runs.shape[1]) <= drafts.counts[:, None]]
        step = batch_of(drafts.rows, batch.positions[order], drafts.counts + 1, sources, np.arange(len(sources)))
        step.pick_tickets = scheduler.ticket[step.pick_rows]
        step.admitted, step.page_changes = batch.admitted, batch.page_changes
        return step

    def deliver(self, batch: Batch, tokens: np.ndarray, scores: np.ndarray | None, delivery: Delivery) -> float:
        """Hand on a verifying step's results as those of so many plain steps, any of which may end a sequence.

        Returns the seconds that the step's drafts were waited for.
        """
        assert self._drafts is not None
        scheduler, (rows, counts, drafts, levels), self._drafts = self._scheduler, self._drafts, None
        firsts, offsets = (counts + 1).cumsum() - counts - 1, np.arange(drafts.shape[1])
        agree = (tokens.take(firsts[:, None] + offsets, mode="clip") == drafts) & (offsets < counts[:, None])
        accepted, had = agree.cumprod(1).sum(1), counts > 0
        self._record.add(rows, levels, counts, accepted)
        self._drafter.accept(rows[had], counts[had], accepted[had])
        self.tally.drafts += int(had.sum())
        self.tally.drafted_tokens += int(counts.sum())
        quiet = delivery.deliver_quietly(rows, drafts, accepted)
        self.tally.accepted_tokens += int(quiet.sum())
        lines, lasts = firsts + quiet, firsts + accepted
        while True:
            rows, tickets = batch.pick_rows[lines], batch.pick_tickets[lines]
            part = replace(batch, picks=lines, pick_rows=rows, pick_tickets=tickets)
            delivery.deliver(part, tokens[lines], None if scores is None else scores[lines])
            if not (going := (lines < lasts) & (scheduler.ticket[rows] == tickets)).any():
                return self._drafter.waited_s
            scheduler.cached[rows[going]] += 1
            scheduler.length[rows[going]] += 1
            lines, lasts = lines[going] + 1, lasts[going]
            self.tally.accepted_tokens += len(lines)

    def _plan(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """How many tokens to draft after each row's known ones, and their levels."""
        scheduler, paging = self._scheduler, self._scheduler.tables.paging
        offered, levels = self._drafter.offer(rows, self._depth)
        if not offered.any():
            return None
        known = scheduler.known[rows]
        most = np.minimum(offered, scheduler.limit[rows] - known - 1) * self._draftable[rows]
        if paging.restarts:  # a token past the switch is computed with other angles
            most = np.where(known > paging.switch, most, np.minimum(most, paging.switch - known))
        self._record.advance(rows, scheduler.ticket[rows], known)
        chances = self._record.chances(rows, levels) * (np.arange(self._depth) < most[:, None])
        counts = worthwhile_counts(chances, self._max_tokens - len(rows), self._costs)
        return None if counts is None else (counts, levels)
