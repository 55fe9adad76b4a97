"""Hands a step's results to their requests, and decides when each ends. Most rows cost no Python until then."""

import time
import traceback

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.sampling import NOT_FINITE
from autodeploy.errors import EngineError, OptionError, first_line
from autodeploy.runtime.grammar import Cursor, Masks
from autodeploy.runtime.outputs import FinishReason
from autodeploy.runtime.request import Completion, Request
from autodeploy.runtime.sampler import has_scripts, read_logprobs
from autodeploy.runtime.scheduler import Batch, Scheduler, Sequence
from autodeploy.runtime.scripts import NUM_SCORES

# An update costs its reader some tens of microseconds with the GIL held, which the engine's thread then waits for.
UPDATES_PER_S = 10_000
MIN_UPDATES_PER_STEP = 32


class Delivery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        num_rows = len(scheduler.length)
        self._inspected = np.zeros(num_rows, bool)  # rows with something to do for every token
        self._streamed = np.zeros(num_rows, bool)
        self._updated_s = np.zeros(num_rows)  # when a streamed row's reader was last woken; 0: not yet
        self._delivered_s = 0.0
        self._stop_ids = np.full((1, num_rows), NOT_FINITE)  # a column for each row: NumPy is slow along a short axis
        self.cursors: dict[Completion, Cursor] = {}
        self.processed: set[Completion] = set()
        """Of the sequences that have started and not ended: those with a grammar, and those with logits processors."""
        self._masks: Masks | None = None
        self.changed: set[Request] = set()
        """Requests whose readers should be woken."""
        self.generated_tokens = 0

    def seat(self, seated: list[tuple[int, Sequence]]) -> None:
        for row, (request, completion) in seated:
            params, count = request.params, len(request.stop_ids)
            self._inspected[row] = bool(params.stop) or params.logprobs is not None
            self._streamed[row], self._updated_s[row] = request.streaming, 0
            if (missing := count + 1 - len(self._stop_ids)) > 0:
                self._stop_ids = np.pad(self._stop_ids, ((0, missing), (0, 0)), constant_values=NOT_FINITE)
            self._stop_ids[:, row] = NOT_FINITE
            if count:
                self._stop_ids[:count, row] = list(request.stop_ids)
            if params.stop and completion.text is None:
                completion.text = request.new_text()
            if request.grammar and completion not in self.cursors:
                self.cursors[completion] = Cursor(request.grammar, len(request.prompt))
            if params.logits_processor:
                self.processed.add(completion)

    def deliver(self, batch: Batch, tokens: np.ndarray, scores: np.ndarray | None) -> None:
        scheduler, sampled = self._scheduler, batch.num_sampled
        if batch.targets is not None and scores is not None:
            self._deliver_prompt_scores(batch, tokens, scores)
        lines = (scheduler.ticket[batch.pick_rows[:sampled]] == batch.pick_tickets[:sampled]).nonzero()[0]
        rows, tokens = batch.pick_rows[lines], tokens[lines]
        ended = scheduler.record(rows, tokens) | (self._stop_ids.take(rows, 1) == tokens).any(0)
        self.generated_tokens += len(rows)
        if scores is not None and has_scripts(scores.shape[1]):
            for row, (is_scripted, *pair) in zip(rows.tolist(), scores[lines, -NUM_SCORES:].tolist(), strict=True):
                if is_scripted:
                    scheduler.sequences[row].request.params.scores.append(pair)  # type: ignore[attr-defined]
        if (busy := ended | self._inspected[rows]).any():
            for line, row, token, last in zip(*(x[busy].tolist() for x in (lines, rows, tokens, ended)), strict=True):
                if (sequence := scheduler.sequences.get(row)) is None:  # a sibling failed the request just now
                    continue
                if token == NOT_FINITE:
                    scheduler.known[row] -= 1
                    self.end(sequence.request, _not_finite())
                else:
                    self._deliver_token(row, sequence, token, last, None if scores is None else scores[line])
        if len(streams := rows[self._streamed[rows] & ~ended]):
            self._update(streams)

    def deliver_quietly(self, rows: np.ndarray, drafts: np.ndarray, accepted: np.ndarray) -> np.ndarray:
        """Record each row's accepted drafts, up to the first that needs a closer look. Returns how many."""
        quiet = (drafts != self._stop_ids[:, rows, None]).all(0) & ~self._inspected[rows, None]
        counts = np.minimum(quiet.cumprod(1).sum(1), accepted)
        self._scheduler.record_drafts(rows, drafts, counts)
        self.generated_tokens += int(counts.sum())
        return counts

    def _update(self, rows: np.ndarray) -> None:
        """Pass on every first token, and then the tokens of as many rows as the time allows, longest waiting first."""
        scheduler, now_s = self._scheduler, time.monotonic()
        count = max(MIN_UPDATES_PER_STEP, int((now_s - self._delivered_s) * UPDATES_PER_S))
        if count < len(rows):
            updated_s = self._updated_s[rows]
            rows = rows[updated_s.argsort()[: count + np.count_nonzero(updated_s == 0)]]
        self._updated_s[rows] = self._delivered_s = now_s
        for row in rows.tolist():
            if (sequence := scheduler.sequences.get(row)) is not None:
                scheduler.flush(row)
                self.changed.add(sequence.request)

    def _deliver_token(self, row: int, sequence: Sequence, token: int, last: bool, scores: np.ndarray | None) -> None:
        request, completion = sequence
        params = request.params
        if params.logprobs is not None and scores is not None:
            completion.logprobs.append(read_logprobs(scores.tolist(), token, params.logprobs))
        if self._inspected[row]:
            completion.tokens.append(token)
        stop: str | int | None = None
        if completion.text is not None:
            may_stop = len(completion.tokens) >= (params.min_tokens or 0)
            stop = completion.text.feed([token] * request.is_text(token), last, may_stop)
        if stop is None and token in (params.stop_token_ids or ()):
            stop = token
        if last or stop is not None:
            completion.stop_reason = stop
            self._finish(sequence, "stop" if stop is not None or token in request.stop_ids else "length")

    def _deliver_prompt_scores(self, batch: Batch, tokens: np.ndarray, scores: np.ndarray) -> None:
        for line in range(batch.num_sampled, len(batch.picks)):
            row = batch.pick_rows[line]
            if self._scheduler.ticket[row] != batch.pick_tickets[line]:
                continue
            request = self._scheduler.sequences[row].request
            if tokens[line] == NOT_FINITE:
                self.end(request, _not_finite())
                continue
            token, count = int(request.prompt[len(request.prompt_logprobs)]), request.params.prompt_logprobs or 0
            request.prompt_logprobs.append(read_logprobs(scores[line].tolist(), token, count))

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        request, completion = sequence
        self._scheduler.remove(completion)
        self.cursors.pop(completion, None)
        self.processed.discard(completion)
        if reason == "cancelled" and completion.text is not None:
            completion.text.feed([], last=True, may_stop=False)
        completion.finish_reason = reason
        if request.streaming or request.done:
            self.changed.add(request)

    def end(self, request: Request, error: BaseException | None = None) -> None:
        """Cancel a request that the scheduler has been given, or fail it."""
        if request.done:
            return
        if error is not None:  # a shutdown may be setting its own
            request.error = error
        for completion in request.completions:
            if completion.finish_reason is None:
                self._finish(Sequence(request, completion), "cancelled")

    def process_logits(self, batch: Batch, logits: Tensor, first_line_index: int) -> None:
        """Edit one slice of a step's logits. Grammars go last, so that nothing can undo them.

        The step before has been delivered, which may have left some of this one's rows empty.
        """
        rows = batch.pick_rows[: batch.num_sampled].tolist()
        if not first_line_index:
            self._fill_masks(rows, logits.device)
        if self.processed:
            self._call_processors(rows[first_line_index : first_line_index + len(logits)], logits)
        if self._masks:
            self._masks.apply(logits, first_line_index)

    def _fill_masks(self, rows: list[int], device: torch.device) -> None:
        scheduler, cursors = self._scheduler, {}
        for line, row in enumerate(rows):
            if (sequence := scheduler.sequences.get(row)) and (cursor := self.cursors.get(sequence.completion)):
                cursor.advance(scheduler.tokens[row, : scheduler.known[row]])
                cursors[line] = cursor
        if cursors or self._masks:
            self._masks = self._masks or Masks(device)
            for line, problem in self._masks.fill(cursors).items():
                if sequence := scheduler.sequences.get(rows[line]):
                    self.end(sequence.request, _grammar_failed(problem))

    def _call_processors(self, rows: list[int], logits: Tensor) -> None:
        """As TensorRT-LLM does. One that raises fails its own request."""
        scheduler = self._scheduler
        stream = torch.cuda.current_stream().cuda_stream if logits.is_cuda else None
        for line, row in enumerate(rows):
            if (sequence := scheduler.sequences.get(row)) is None or not sequence.request.params.logits_processor:
                continue
            request, own = sequence.request, logits[line, None, None]
            try:
                for processor in request.params.logits_processor:  # type: ignore[union-attr]
                    result = processor(
                        request.id, own, [scheduler.tokens[row, : scheduler.known[row]].tolist()], stream, None
                    )
                    if result is not None:
                        own.copy_(result.reshape(own.shape))  # a copy alone would broadcast a single number
            except Exception as cause:
                self.end(request, _processor_failed(cause))


def _processor_failed(cause: Exception) -> EngineError:
    """The tracebacks become text, because their frames lead back to the weights and the cache."""
    link: BaseException | None = cause
    while link is not None and link.__traceback__ is not None:
        link.add_note("".join(["Raised at:\n", *traceback.format_tb(link.__traceback__)]).rstrip())
        link.__traceback__, link = None, link.__cause__ or link.__context__
    error = EngineError(f"The logits processor raised {type(cause).__name__}: {first_line(cause)}")
    error.__cause__ = cause
    return error


def _grammar_failed(problem: str) -> EngineError:
    error = EngineError(f"The schema or grammar cannot be followed any further: {problem}")
    error.__cause__ = OptionError(problem)
    return error


def _not_finite() -> EngineError:
    return EngineError(
        "The logits were NaN or infinite, or ruled out every token. "
        "If the model is in float16, use bfloat16 or float32."
    )
