"""Finds silence and pauses, and cuts long audio at them into pieces that can be transcribed at the same time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from autodeploy.errors import AudioError

_FRAMES_PER_S = 100
_SILENT = 1e-8  # the power of -80 dB: a few steps of 16-bit audio
_QUIET = 10**-2  # a pause has at most this much of the power of the speech around it
_PAUSES_S = (0.5, 0.25)  # the longer kind is likelier to end a sentence; a shorter gap may be inside a word
_LATELY_S = 3
_FAINT = 10**-3.5  # of the loudest sound
_GAP_S, _BREATH_S, _SYLLABLE_S = 0.06, 0.15, 0.25
_OCTAVES_HZ, _STEADY = np.array([200, 500, 1000, 2000, 4000]), 1.75
_FULL_SCALE = 16.0


class Piece(NamedTuple):
    """At most one window of samples."""

    offset: int
    samples: np.ndarray
    ends_clean: bool
    """At a pause, or at the end of the audio. Otherwise the cut may be inside a word."""
    is_last: bool


def powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """Of each whole frame, about its mean."""
    size = rate // _FRAMES_PER_S
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    with np.errstate(all="ignore"):
        return np.einsum("ij,ij->i", frames, frames) / size - (np.einsum("ij->i", frames) / size) ** 2


class Sound(NamedTuple):
    samples: np.ndarray
    """Scaled down, if they were far beyond full scale."""
    onset_s: float
    """Shortly before the first thing that could be speech."""


def sound_of(samples: np.ndarray, rate: int, skip_steady: bool) -> Sound | None:
    """None if there can be no speech."""
    levels = powers(samples, rate)
    loudest = float(levels.max(initial=0))
    if not np.isfinite(loudest) or not np.isfinite(samples[-rate // _FRAMES_PER_S :]).all():
        raise AudioError("The audio has samples that are NaN or infinite.")
    if loudest < _SILENT or (skip_steady and _is_steady(samples, levels, rate)):
        return None
    onset_s = max(int((levels > _FAINT * loudest).argmax()) / _FRAMES_PER_S - _SYLLABLE_S, 0)
    return Sound(samples / np.abs(samples).max() if loudest > _FULL_SCALE else samples, onset_s)


def _is_steady(samples: np.ndarray, levels: np.ndarray, rate: int) -> bool:
    """Whether no octave of the voice ever rises above its usual level, as in hiss or hum. Syllables would."""
    if len(samples) < rate or _rises(levels, _STEADY**3, _SILENT):
        return False
    # The transform takes as long as a GPU does to transcribe. Speech of an even volume is spared it by its consonants.
    if _rises(powers(np.diff(samples), rate), 1.15 * _STEADY, _SILENT):
        return False
    size = 2 * (rate // _FRAMES_PER_S)
    frames = np.lib.stride_tricks.sliding_window_view(samples, size)[:: size // 2] * np.hanning(size)
    octaves = np.add.reduceat(np.abs(np.fft.rfft(frames)) ** 2, _OCTAVES_HZ * size // rate, 1)
    return not any(_rises(band, _STEADY, size**2 * _SILENT) for band in octaves.T)


def _rises(levels: np.ndarray, factor: float, floor: float) -> bool:
    """Whether a syllable's worth of them is so many times the usual."""
    levels = _smoothed(levels, _SYLLABLE_S) + floor
    return bool(levels.max() >= factor * np.median(levels))


def is_quiet_from(samples: np.ndarray, start: int, rate: int) -> bool:
    """Whether the samples from `start` on are a pause, compared with those before."""
    levels, first = powers(samples, rate), start * _FRAMES_PER_S // rate
    after = _smoothed(levels[first:], _GAP_S)
    return not len(after) or after.max() <= _pause_level(levels)


def nearest_gap(samples: np.ndarray, near: int, reach: int, rate: int) -> int:
    """The quietest moment within `reach` of `near`. A model's times are too rough to cut by."""
    first = max(near - reach, 0)
    levels = _smoothed(powers(samples[first : near + reach], rate), _GAP_S)
    return first + _middle(int(levels.argmin()), _GAP_S, rate) if len(levels) else near


def is_between_words(samples: np.ndarray, at: int, rate: int) -> bool:
    """Whether it is quiet there for longer than within a word."""
    levels, frame, reach = powers(samples, rate), at * _FRAMES_PER_S // rate, round(_BREATH_S * _FRAMES_PER_S)
    around = _smoothed(levels[max(frame - reach, 0) : frame + reach], _BREATH_S)
    return bool(around.min(initial=np.inf) <= _pause_level(levels))


def cut(blocks: Iterable[np.ndarray], window: int, rate: int) -> Iterator[Piece]:
    """The last piece may be empty."""
    offset, held = 0, np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate((held, block)) if len(held) else block
        while len(held) > window:
            pause = _last_pause(held[:window], rate)
            size = pause or window
            yield Piece(offset, held[:size], pause is not None, False)
            offset, held = offset + size, held[size:]
    yield Piece(offset, held, True, True)


def _last_pause(samples: np.ndarray, rate: int) -> int | None:
    """In the second half, and shortly before speech goes on: a window's first time must be within a second."""
    levels = powers(samples, rate)
    overall, half = _pause_level(levels), len(levels) // 2
    # Next to a loud voice, all that a distant one says would pass for a pause.
    for most in (min(overall, _pause_level(levels[-_LATELY_S * _FRAMES_PER_S :])), overall):
        for length_s in _PAUSES_S:
            if len(starts := np.flatnonzero(_smoothed(levels[half:], length_s) <= most)):
                return _middle(half + int(starts[-1]), length_s, rate)
    return None


def _pause_level(levels: np.ndarray) -> float:
    """From a high quantile, so that a bang does not make speech look like a pause."""
    return max(_QUIET * float(np.quantile(levels, 0.75)), _SILENT) if len(levels) else _SILENT


def _smoothed(levels: np.ndarray, length_s: float) -> np.ndarray:
    count = round(length_s * _FRAMES_PER_S)
    return np.convolve(levels, np.full(count, 1 / count), "valid") if len(levels) >= count else levels[:0]


def _middle(frame: int, length_s: float, rate: int) -> int:
    return frame * (rate // _FRAMES_PER_S) + round(length_s * rate / 2)
