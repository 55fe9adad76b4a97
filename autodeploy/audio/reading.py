"""Reads a window's tokens: which segments stand, and where to listen next.

What stands after some tokens still stands after more. So a stream never takes text back, and equals the whole result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autodeploy.runtime.scripts import Alphabet

_EDGE_S = 1.0  # a segment that ends this near a cut may have lost its last word
_LOOP_REPEATS, _LOOP_TOKENS = 3, 24  # after the first copy, a loop has at least this many copies and this many tokens


class Span(NamedTuple):
    """A segment, as a slice of the tokens. Its times count from the start of the window."""

    first: int
    stop: int
    start_s: float
    end_s: float | None
    truncated: bool = False


@dataclass
class Reading:
    spans: list[Span] = field(default_factory=list)
    """Until the reading is final, the last may have no end."""
    final: bool = False
    resume_s: float | None = None
    """The audio from here on has to be heard again."""
    retry_from: int | None = None
    """A loop began at this token. If it is not tried again from there, the rest of the window is lost."""
    looped: bool = False


@dataclass(frozen=True)
class Reader:
    alphabet: Alphabet
    timestamp_s: float
    length_s: float
    ends_clean: bool
    timestamps: bool
    guard_loops: bool
    max_tokens: int

    def read(self, tokens: Sequence[int], ended: bool, kept: int = 0) -> Reading:
        """`tokens` follow the opening. The first `kept` stand in any case: they are from an earlier attempt."""
        spans = self._spans(tokens)
        if spans and spans[-1].start_s >= self.length_s:  # it is in the padding, and so is all that may follow
            tokens, ended = [*tokens[: spans.pop().first], self.alphabet.end], True
        stopped = bool(tokens) and tokens[-1] == self.alphabet.end
        places = [index for index, token in enumerate(tokens) if token < self.alphabet.end]
        fresh, period = _repeats([tokens[index] for index in places]) if self.guard_loops else (len(places), None)
        safe = places[fresh] if fresh < len(places) else len(tokens)
        if period:
            return self._after_loop(spans, max(safe, kept), places[fresh + period])
        if not ended:
            return Reading(self._standing(spans, safe))
        if self.ends_clean and stopped:
            # A segment that was begun and left empty says that more follows.
            if len(spans) > 1 and spans[-1].first > (places[-1] if places else 0):
                return Reading(spans[:-1], True, spans[-2].end_s)
            return Reading(self._closed(spans), True)
        standing = self._standing(spans, len(tokens))
        if standing and standing[-1].end_s is None and standing[-1].first > (places[-1] if places else 0):
            standing.pop()
        if standing and standing[-1].end_s is not None:
            return Reading(standing, True, standing[-1].end_s)
        return Reading(self._closed(standing or spans, truncated=not stopped), True)

    def _spans(self, tokens: Sequence[int]) -> list[Span]:
        """Up to the first that starts after the audio has ended."""
        if not self.timestamps:
            return [Span(0, len(tokens), 0.0, None)]
        spans: list[Span] = []
        for index, token in enumerate(tokens):
            if token >= self.alphabet.first_timestamp:
                time_s = (token - self.alphabet.first_timestamp) * self.timestamp_s
                if spans and spans[-1].end_s is None:
                    spans[-1] = spans[-1]._replace(stop=index + 1, end_s=min(time_s, self.length_s))
                    continue
                # A short clip's first time can be late, and its words right.
                spans.append(Span(index, len(tokens), time_s if spans or time_s < self.length_s else 0.0, None))
                if spans[-1].start_s >= self.length_s:
                    break
        return spans

    def _standing(self, spans: list[Span], safe: int) -> list[Span]:
        """Those that nothing to come can undo, given that the tokens before `safe` are no loop."""
        standing = []
        for span in spans:
            if span.end_s is not None and span.stop <= safe:
                if not self.ends_clean and span.end_s > self.length_s - _EDGE_S:
                    break
                standing.append(span)
                continue
            # Late in the budget, a segment may not get its end. It is then heard again, and so is not shown yet.
            if self.ends_clean and span.first < min(safe, self.max_tokens / 2):
                standing.append(span._replace(stop=min(span.stop, safe), end_s=None))
            break
        return standing

    def _after_loop(self, spans: list[Span], second: int, third: int) -> Reading:
        """`second` and `third` are where those copies begin.

        If whole segments repeat, the speaker may really be repeating them. Listening again from there tells.
        """
        for count, span in enumerate(spans, 1):
            if span.end_s is not None and second - 1 <= span.stop <= third:  # the next one's time may lie between
                return Reading(spans[:count], True, span.end_s, looped=True)
        kept = [span for span in spans if span.first < second]
        kept[-1:] = [span._replace(stop=second, end_s=None) for span in kept[-1:]]
        return Reading(self._closed(kept, truncated=True), True, retry_from=second, looped=True)

    def _closed(self, spans: list[Span], truncated: bool = False) -> list[Span]:
        return [one._replace(end_s=self.length_s, truncated=truncated) if one.end_s is None else one for one in spans]


def _repeats(tokens: Sequence[int]) -> tuple[int, int | None]:
    """How many tokens come before the longest ending that repeats what precedes it; and its period, if it is a loop."""
    places: dict[int, list[int]] = {}
    runs: dict[int, int] = {}  # by period
    for index, token in enumerate(tokens):
        earlier = places.setdefault(token, [])
        runs = {index - place: runs.get(index - place, 0) + 1 for place in reversed(earlier)} if earlier else {}
        for period, run in runs.items():
            if run >= _LOOP_TOKENS and run >= _LOOP_REPEATS * period:
                return index + 1 - run, period
        earlier.append(index)
    return len(tokens) - max(runs.values(), default=0), None
