"""From logits to tokens and logprobs. A step runs only the stages that some line of it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.sampling import Draw
from autodeploy.custom_ops.step import SCRATCH_ROW
from autodeploy.runtime.adjustments import Adjustments, needs_adjusting
from autodeploy.runtime.outputs import Logprob, TokenLogprobs
from autodeploy.runtime.params import MAX_LOGPROBS
from autodeploy.runtime.scheduler import Batch, Sequence
from autodeploy.runtime.scripts import NUM_SCORES, Scripts, Stage, script_of

_SLICE_LINES = 128  # float32 copies of the logits exist for this many lines at a time
_COPIES = 5
_TOP_SIZES = (0, 8, 32, MAX_LOGPROBS)
MAX_SCORES = 2 + 2 * MAX_LOGPROBS + NUM_SCORES


class Stages(NamedTuple):
    adjust: bool = False
    top: int | None = None
    """How many of the likeliest tokens to report. None: no logprobs at all."""
    script: Stage = Stage.OFF


PLAIN = Stages()


class Sampler:
    @staticmethod
    def extra_bytes(num_rows: int, width: int) -> int:
        """What the optional stages take, when they are first used."""
        return Adjustments.nbytes(num_rows, width) + _COPIES * 4 * min(_SLICE_LINES, max(num_rows, 128)) * width

    def __init__(self, kernel_for: Callable[[Any], Callable[..., Tensor]], last_tokens: Tensor, width: int) -> None:
        self._sample, self._adjust, self._score = map(kernel_for, (ops.sample, ops.adjust_logits, ops.score_logits))
        self._last_tokens, self._width = last_tokens, width
        num_rows = len(last_tokens)
        self._draws = np.zeros((num_rows, len(Draw)))
        self._draws[SCRATCH_ROW, Draw.TARGET] = -1
        self._needs = np.zeros((num_rows, 3), np.int64)  # adjusting, and each kind of logprobs as its count + 1
        self._any_needs = False
        self._adjustments: Adjustments | None = None
        self._scripts: Scripts | None = None

    def seat(self, seated: list[tuple[int, Sequence]]) -> None:
        sizes = (len(self._draws), self._width, self._last_tokens.device)
        for row, sequence in seated:
            params, adjusts = sequence.request.params, needs_adjusting(sequence)
            temperature = 0 if params.is_greedy else params.temperature or 1
            top_k = params.top_k if 0 < (params.top_k or 0) < self._width else 0
            seed = sequence.completion.seed
            self._draws[row] = temperature, top_k, params.top_p or 1, params.min_p or 0, seed, 0, row, -1
            self._needs[row] = adjusts, *(0 if n is None else n + 1 for n in (params.logprobs, params.prompt_logprobs))
            if script := script_of(sequence):
                self._scripts = self._scripts or Scripts(script.alphabet, *sizes)
            if adjusts:
                self._adjustments = self._adjustments or Adjustments(self._adjust, *sizes)
        self._any_needs = bool(self._scripts or self._needs.any())
        if self._scripts:
            self._scripts.seat(seated)
        if self._adjustments:
            self._adjustments.seat(seated)

    def describe(self, batch: Batch, draws: np.ndarray) -> Stages:
        """Fill `draws`, which may have padding lines, for the batch's picks."""
        sampled, picked = batch.num_sampled, len(batch.picks)
        self._draws.take(batch.pick_rows[:sampled], 0, draws[:sampled], "clip")  # the default mode makes a copy
        draws[:sampled, Draw.POSITION] = batch.pick_positions[:sampled]
        draws[sampled:] = self._draws[SCRATCH_ROW]
        if not self._any_needs:
            return PLAIN
        adjust, most, _ = self._needs[batch.pick_rows[:sampled]].max(0, initial=0).tolist()
        if batch.targets is not None:
            draws[sampled:picked, Draw.TARGET] = batch.targets
            most = max(most, self._needs[batch.pick_rows[sampled:], 2].max())
        top = next(size for size in _TOP_SIZES if size + 1 >= most) if most else None
        if self._scripts is None:
            return Stages(bool(adjust), top)
        return Stages(bool(adjust), top, self._scripts.stage(batch.pick_rows[:sampled], batch.pick_positions[:sampled]))

    def __call__(
        self, logits: Tensor, draws: Tensor, stages: Stages, edit: Callable[[Tensor, int], None] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Tokens, and scores for `read_logprobs`. `edit(logits, first_line)` may change a slice of logits in place."""
        if stages == PLAIN and edit is None:
            return self._sample(logits, draws, self._last_tokens), None
        adjustments = self._adjustments if stages.adjust else None
        scripts = self._scripts if stages.script else None
        tokens, scores = [], []
        for first in range(0, len(logits), _SLICE_LINES):
            raw, lines = logits[first : first + _SLICE_LINES], draws[first : first + _SLICE_LINES]
            final = adjustments.apply(raw, lines) if adjustments else raw.to(torch.float32, copy=True) if edit else raw
            if edit:
                edit(final, first)
            if scripts:
                final, held = scripts.restrict(final, lines, stages.script)
            tokens.append(self._sample(final, lines, self._last_tokens))
            del final
            columns = []
            if stages.top is not None:
                columns.append(self._score(raw, lines, tokens[-1], min(stages.top, self._width)))
            if scripts:
                columns.append(scripts.advance(raw, tokens[-1], stages.script, held))
                del held
            if columns:
                scores.append(_joined(columns, 1))
        chosen = _joined(tokens, 0)
        if adjustments:
            adjustments.count(chosen, draws)
        return chosen, _joined(scores, 0) if scores else None


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def has_scripts(num_scores: int) -> bool:
    """Whether a line of scores ends with the scripts' columns."""
    return num_scores % 2 == NUM_SCORES % 2


def read_logprobs(scores: list[float], token: int, count: int) -> TokenLogprobs:
    top = (len(scores) - NUM_SCORES * has_scripts(len(scores))) // 2 - 1
    own, count = {token: Logprob(scores[0], int(scores[1]))}, min(count, top)
    if not count:
        return own
    entry = own.copy()
    entry.update(zip(map(int, scores[2 : 2 + count]), map(Logprob, scores[2 + top :], range(1, count + 1))))  # noqa: B905
    entry.update(own)
    return entry
