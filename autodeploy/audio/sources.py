"""Turns what users pass as audio into blocks of mono float32 samples, which are decoded only as they are needed."""

import io
import numbers
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from autodeploy.errors import AudioError, OptionError
from autodeploy.extras import require_extra
from autodeploy.validation import integer

Blocks = Generator[np.ndarray, None, None]

RATES_HZ = (1000, 768_000)
BLOCK_S = 10
_MAX_CHANNELS = 64
_CANCELLED = 0.01  # of the loudest channel's power


def is_single(audio: Any) -> bool:
    """Whether `audio` is one recording rather than several."""
    if isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], numbers.Number):
        return True
    if isinstance(audio, list | tuple):
        return bool(audio) and isinstance(audio[0], numbers.Number)
    return hasattr(audio, "read") or not isinstance(audio, Iterator)


def may_stall(audio: Any) -> bool:
    """Whether a read can wait for ever, as one from a pipe does."""
    if isinstance(audio, str | os.PathLike):
        return not os.path.isfile(os.path.expanduser(audio))
    try:
        return hasattr(audio, "read") and not getattr(audio, "seekable", bool)()
    except (OSError, ValueError):  # reading it will say what is wrong
        return False


def blocks_of(audio: Any, given_rate: Any, rate: int, max_duration_s: float | None) -> Blocks:
    """A wrong kind of argument is an error at once. What is wrong with the audio itself is found by iterating."""
    if isinstance(audio, Mapping) and {"array", "sampling_rate"} <= audio.keys():
        audio, given_rate = audio["array"], audio["sampling_rate"]
    elif isinstance(audio, tuple) and len(audio) == 2:
        audio, given_rate = audio
    if isinstance(audio, bytes | bytearray | memoryview):
        audio = io.BytesIO(audio)
    if isinstance(audio, str | os.PathLike) or (hasattr(audio, "read") and not isinstance(audio, io.TextIOBase)):
        if given_rate is not None:
            raise OptionError("A file has its own sample rate. Give one only with an array of samples.")
        require_extra("audio", "Reading an audio file", "av")
        from autodeploy.audio.decoding import decode

        return _bounded(decode(audio, rate, max_duration_s), rate, max_duration_s)
    channels = _channels(audio)
    if given_rate is None:
        raise OptionError("An array needs its rate: give (samples, 16000), or sample_rate=16000.")
    if isinstance(given_rate, float) and given_rate.is_integer():
        given_rate = int(given_rate)
    size = 3 * BLOCK_S * integer("sample_rate", given_rate, *RATES_HZ)
    blocks: Blocks = (mono(channels[:, at : at + size]) for at in range(0, channels.shape[1], size))
    if given_rate != rate:
        require_extra("audio", f"Audio that is not at {rate} Hz", "av")
        from autodeploy.audio.decoding import resample

        blocks = resample(blocks, int(given_rate), rate)
    return _bounded(blocks, rate, max_duration_s)


def mono(channels: np.ndarray) -> np.ndarray:
    """The mean of (channels, samples), as float32. Where they cancel, as with one wired in reverse, the loudest."""
    if channels.dtype.kind in "iu":
        half = 2.0 ** (8 * channels.dtype.itemsize - 1)
        channels = channels / np.float32(half) - (channels.dtype.kind == "u")
    channels = channels.astype(np.float32, copy=False)
    if len(channels) == 1:
        return channels[0]
    with np.errstate(all="ignore"):
        mean, powers = channels.mean(0), np.einsum("ij,ij->i", channels, channels)
        return channels[powers.argmax()] if np.einsum("i,i", mean, mean) < _CANCELLED * powers.max() else mean


def too_long(max_duration_s: float) -> AudioError:
    return AudioError(f"The audio is longer than the limit of {max_duration_s:,g} s. Send it in parts.")


def _channels(audio: Any) -> np.ndarray:
    if hasattr(audio, "detach"):
        audio = (audio.float() if audio.is_floating_point() else audio).detach().cpu()
    try:
        array = np.asarray(audio)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise OptionError(f"Audio is a path, a file's bytes, or samples with one or two axes, not {audio!r:.60}.")
    if array.dtype.kind != "f" and array.dtype.itemsize > 4:
        raise OptionError("The scale of 64-bit integer samples is unknown. Give floats from -1 to 1, or int16.")
    if array.ndim == 1 or not array.size:
        return array.reshape(1, array.size)
    if min(array.shape) > _MAX_CHANNELS:
        raise OptionError(f"An array of shape {array.shape} has over {_MAX_CHANNELS} channels. Give clips as a list.")
    return array.T if array.shape[0] > array.shape[1] else array


def _bounded(blocks: Blocks, rate: int, max_duration_s: float | None) -> Blocks:
    count = 0
    with closing(blocks):
        for block in blocks:
            if (count := count + len(block)) > rate * (max_duration_s or np.inf):
                raise too_long(max_duration_s or 0)
            yield block
