"""The order that a transcript's tokens must keep. It is enforced on the device, so a step never waits for the host."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.sampling import Draw
from autodeploy.runtime.params import SamplingParams
from autodeploy.runtime.scheduler import Sequence
from autodeploy.runtime.transfer import upload

MAX_OPENING = 3
NUM_SCORES = 3


@dataclass(frozen=True)
class Alphabet:
    """What the ids mean: text, `end`, other marks, and from `first_timestamp` on, times. An engine has only one."""

    end: int
    first_timestamp: int
    no_timestamps: int
    no_speech: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_start: int | None
    """How many steps after `first_timestamp` the first time may be."""


@dataclass(frozen=True)
class Script:
    alphabet: Alphabet
    timestamps: bool
    opening: tuple[range, ...] = ()
    """The ids that each token before the transcript is chosen from."""
    resumed: tuple[int, ...] = ()
    """The part of the transcript that the prompt ends with."""


@dataclass(kw_only=True)
class ScriptedParams(SamplingParams):
    script: Script
    scores: list[list[float]] = field(default_factory=list)
    """The engine adds a pair for each token: its logprob among those allowed, and for the first, that of no speech."""


class Stage(IntEnum):
    OFF = 0
    TRANSCRIPT = 1
    OPENING = 2  # some line is at its first token, or in its opening


class _Phase(IntEnum):
    FREE = 0
    UNTIMED_FIRST = 1
    UNTIMED = 2
    FIRST = 3
    OPENED = 4  # by a segment's first timestamp
    IN_TEXT = 5
    CLOSED = 6


_NEXT = np.array([(0, 0), (2, 2), (2, 2), (5, 4), (5, 4), (5, 6), (5, 4)])  # by phase: after text, after a timestamp
_PHASE, _HIGHEST, _START, _SCORED_ID, _RANGES = range(5)  # a row's columns
_COLUMNS = _RANGES + 2 * (MAX_OPENING + 1)


def script_of(sequence: Sequence) -> Script | None:
    return getattr(sequence.request.params, "script", None)


class Scripts:
    """Each row has a phase, which each token advances. Rows with no script stay in `FREE`, which allows everything."""

    def __init__(self, alphabet: Alphabet, num_rows: int, width: int, device: torch.device) -> None:
        self._alphabet, self._width, self._device = alphabet, width, device
        self._rules, self._next = upload(_rules(alphabet, width), device), upload(_NEXT, device)
        self._ids = torch.arange(width, device=device)
        self._rows = torch.zeros(num_rows, _COLUMNS, dtype=torch.int64, device=device)
        self._opening_ends = np.full(num_rows, -1)  # the position of the last logits of the opening; -1: no script

    def seat(self, seated: list[tuple[int, Sequence]]) -> None:
        table = np.zeros((len(seated), 1 + _COLUMNS), np.int64)
        for line, (row, sequence) in zip(table, seated, strict=True):
            line[0], self._opening_ends[row] = row, -1
            if (script := script_of(sequence)) is None:
                continue
            assert script.alphabet == self._alphabet
            said = [*script.resumed, *sequence.completion.tokens[len(script.opening) :]]
            phase = _Phase.FIRST if script.timestamps else _Phase.UNTIMED_FIRST
            for token in said:
                phase = _NEXT[phase, int(token >= self._alphabet.first_timestamp)]
            start = len(sequence.request.prompt) - 1
            bounds = [bound for ids in script.opening for bound in (ids.start, ids.stop)]
            values = [phase, max(said, default=0), start, self._alphabet.no_speech, *bounds]
            line[1 : 1 + len(values)], self._opening_ends[row] = values, start + max(len(script.opening) - 1, 0)
        uploaded = upload(table, self._device)
        self._rows.index_copy_(0, uploaded[:, 0], uploaded[:, 1:])

    def stage(self, rows: np.ndarray, positions: np.ndarray) -> Stage:
        ends = self._opening_ends[rows]
        return Stage.OPENING if (positions <= ends).any() else Stage.TRANSCRIPT if (ends >= 0).any() else Stage.OFF

    def restrict(self, logits: Tensor, draws: Tensor, stage: Stage) -> tuple[Tensor, tuple[Tensor, ...]]:
        """float32 logits with only what may come next, and what `advance` needs."""
        first, rows = self._alphabet.first_timestamp, draws[:, Draw.ROW].long()
        state = self._rows[rows]
        phase = state[:, _PHASE]
        if stage == Stage.OPENING:
            step = (draws[:, Draw.POSITION, None].long() - state[:, _START, None]).clamp(0, MAX_OPENING)
            low, high = (state.gather(1, 2 * step + _RANGES + side) for side in (0, 1))
            phase = phase * (high[:, 0] == 0)
        bias, times, margin = self._rules[phase].split((self._width, self._width - first, 1), 1)
        allowed = bias + logits
        if stage == Stage.OPENING:
            allowed.masked_fill_((high > 0) & ((self._ids < low) | (self._ids >= high)), -torch.inf)
        allowed[:, first:].masked_fill_(times < state[:, _HIGHEST, None], -torch.inf)
        # A time is spread over many tokens, so together they compete with the best of the rest.
        mass = allowed.softmax(-1)
        timed = mass[:, first:].sum(-1, keepdim=True)
        must_time = timed > mass[:, :first].amax(-1, keepdim=True) + margin
        allowed[:, :first].masked_fill_(must_time, -torch.inf)
        return allowed, (rows, state, phase, mass, timed.where(must_time, 1))

    def advance(self, logits: Tensor, tokens: Tensor, stage: Stage, held: tuple[Tensor, ...]) -> Tensor:
        """For each line: the id of no speech (0 with no script), the token's logprob, and that of no speech or NaN."""
        rows, state, phase, mass, total = held
        tokens = tokens.clamp(min=0)
        following = self._next[phase, (tokens >= self._alphabet.first_timestamp).long()]
        own = (mass.gather(1, tokens[:, None]) / total).log_()
        if stage == Stage.OPENING:
            following = following.where(phase > 0, state[:, _PHASE])
            no_speech = logits.log_softmax(-1, dtype=torch.float32)[:, self._alphabet.no_speech, None]
        else:
            no_speech = torch.full_like(own, torch.nan)
        state[:, _PHASE] = following
        state[:, _HIGHEST].clamp_(min=tokens)
        self._rows.index_copy_(0, rows, state)
        return torch.cat((state[:, _SCORED_ID, None].float(), own, no_speech), 1)


def _rules(alphabet: Alphabet, width: int) -> np.ndarray:
    """For each phase: a bias for each id; for each time, the highest id so far that allows it; and a margin."""
    first = alphabet.first_timestamp
    bias = np.zeros((len(_Phase), width), np.float32)
    bias[_Phase.UNTIMED_FIRST :, list(alphabet.suppressed)] = -np.inf
    for phase in (_Phase.UNTIMED_FIRST, _Phase.FIRST):
        bias[phase, list(alphabet.suppressed_first)] = -np.inf
    bias[_Phase.FIRST :, alphabet.no_timestamps] = -np.inf
    bias[_Phase.FIRST, :first] = bias[_Phase.OPENED, first:] = bias[_Phase.CLOSED, : alphabet.end] = -np.inf
    if alphabet.latest_start is not None:
        bias[_Phase.FIRST, first + alphabet.latest_start + 1 :] = -np.inf
    times = np.tile(np.arange(first, width, dtype=np.float32) - 1, (len(_Phase), 1))
    times[_Phase.CLOSED] += 1  # a segment may start where the last one ended
    margin = np.zeros((len(_Phase), 1), np.float32)
    times[: _Phase.FIRST] = margin[: _Phase.FIRST] = np.inf
    return np.concatenate((bias, times, margin), 1)
