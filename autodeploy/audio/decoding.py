"""Decodes and resamples with PyAV. FFmpeg reads the one file that it is handed, and can open nothing else."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import av
import numpy as np

from autodeploy.audio import wav
from autodeploy.audio.sources import BLOCK_S, RATES_HZ, Blocks, mono, too_long
from autodeploy.errors import AudioError

# Containers that hold their own audio. Playlists and scripts, such as hls, dash and concat, name other files.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,loas,matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,nistsphere,ogg,"
    "rm,tta,voc,w64,wav,wv"
)
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
# Others may guess their duration from the first packets' bit rate, and be several times too high.
_KNOW_DURATION = ("aiff", "caf", "flac", "matroska", "mov", "wav")
_MAX_BAD_PACKETS = 8  # tags and cut ends make a few
_MAX_EMPTY_STRETCHES = 2**16  # of 64 KiB each
_LEAST_GAP_S, _MAX_GAP_S = 0.05, 600.0


def decode(source: Any, rate: int, max_duration_s: float | None) -> Blocks:
    """Of a path or a binary file. A path is never taken for a URL."""
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                source = stack.enter_context(open(os.path.expanduser(source), "rb"))
            seekable = getattr(source, "seekable", bool)()
            if seekable and max_duration_s:
                _require_short(source, max_duration_s)
            container = stack.enter_context(_open(_for_ffmpeg(source, seekable)))
            if not container.streams.audio:
                raise AudioError("The file has no audio track.")
            # Subtitles count from the start of the picture, which can be before that of the sound.
            is_film = container.streams.video and container.start_time is not None
            yield from _converted(
                _frames(container), rate, container.start_time / av.time_base if is_film else math.inf
            )
    except av.FFmpegError:
        advice = "WAV, FLAC, MP3, MP4, Ogg and WebM all work."
        if not seekable:
            advice = "MP4, M4A and CAF usually cannot come from a pipe: name the file."
        raise AudioError(f"The file is not audio, or is damaged. {advice}") from None
    except AudioError:
        raise
    except (OSError, ValueError) as error:
        raise AudioError(f"The file cannot be read: {str(error).rstrip('.'):.300}.") from None


def resample(blocks: Iterable[np.ndarray], given_rate: int, rate: int) -> Blocks:
    def frame_of(block: np.ndarray) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], format="flt", layout="mono")
        frame.sample_rate = given_rate
        return frame

    resampler = av.AudioResampler("flt", "mono", rate)
    for frame in itertools.chain(map(frame_of, blocks), [None]):
        yield from (one.to_ndarray()[0] for one in resampler.resample(frame))


def _open(file: Any) -> Any:
    return av.open(file, "r", container_options=_OPTIONS)


def _require_short(source: Any, max_duration_s: float) -> None:
    """By its header, so that nothing is transcribed in vain."""
    start = source.tell()
    with _open(_Seekable(source)) as container:
        duration = container.duration if container.format.name.partition(",")[0] in _KNOW_DURATION else None
    if (duration or 0) > (max_duration_s + 1) * av.time_base:
        raise too_long(max_duration_s)
    source.seek(start)


def _for_ffmpeg(source: Any, seekable: bool) -> "_Stream | _Seekable":
    """Without the file's name, which FFmpeg would take as a hint, and without `close`."""
    if wav.is_wav(head := wav.exactly(source.read, 12)) and not (seekable and wav.has_late_format(source)):
        return _Stream(wav.unbroken(head, source.read))
    if not seekable:
        return _Stream(itertools.chain([head], wav.pieces(source.read)))
    source.seek(source.tell() - len(head))
    return _Seekable(source)


class _Stream:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._held = filter(None, pieces), b""

    def read(self, size: int) -> bytes:
        data = self._held or next(self._pieces, b"")
        self._held = data[size:]
        return data[:size]


class _Seekable:
    def __init__(self, file: Any) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header can point anywhere
            return -1


def _packets(container: Any, stream: Any) -> Iterator[av.Packet]:
    """MPEG-TS asks to be tried again after each stretch in which it found nothing."""
    for _ in range(_MAX_EMPTY_STRETCHES):
        with suppress(av.error.BlockingIOError):
            yield from container.demux(stream)
            return
    raise AudioError("The file's audio is damaged.")


def _frames(container: Any) -> Iterator[av.AudioFrame]:
    stream, bad, good = container.streams.best("audio") or container.streams.audio[0], 0, 0
    if stream.codec_context is None:
        raise AudioError("The file's audio has a codec that FFmpeg cannot decode.")
    stream.codec_context.thread_count = 1
    for packet in _packets(container, stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if (bad := bad + 1) > _MAX_BAD_PACKETS:
                raise
            continue
        good += len(frames)
        yield from frames
    if bad > good:
        raise AudioError("The file's audio is damaged.")


def _converted(frames: Iterable[av.AudioFrame], rate: int, origin_s: float) -> Iterator[np.ndarray]:
    """Files that were joined end to end change their form on the way. Their times are wrong from then on."""
    runs = itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name))
    for index, ((given_rate, *_), run) in enumerate(runs):
        if not RATES_HZ[0] <= given_rate <= RATES_HZ[1]:
            raise AudioError(f"The audio is at {given_rate:,} Hz. Rates from {RATES_HZ[0]:,} to {RATES_HZ[1]:,} work.")
        size = BLOCK_S * min(given_rate, 48_000)
        blocks = _continuous(run, size, math.inf if index else origin_s, is_timed=not index)
        yield from blocks if given_rate == rate else resample(blocks, given_rate, rate)


def _continuous(frames: Iterable[av.AudioFrame], size: int, next_s: float, is_timed: bool) -> Iterator[np.ndarray]:
    """Mono blocks of about `size`. What was lost or never sent becomes silence, so that later times stay right."""
    held = av.AudioFifo()  # converting each small frame would take longer than decoding it
    for frame in frames:
        rate, start_s = frame.sample_rate, frame.time if is_timed and frame.time is not None else next_s
        if _LEAST_GAP_S < start_s - next_s < _MAX_GAP_S:  # a longer one is a clock that starts again
            yield from _mixed(held)
            missing = round((start_s - next_s) * rate)
            yield from (np.zeros(min(size, missing - done), np.float32) for done in range(0, missing, size))
        next_s, frame.pts = start_s + frame.samples / rate, None
        held.write(frame)
        if held.samples >= size:
            yield from _mixed(held)
    yield from _mixed(held)


def _mixed(held: av.AudioFifo) -> Iterator[np.ndarray]:
    """Empties `held`. FFmpeg's own mix needs to know where each channel's speaker stands, and drops some."""
    if (frame := held.read()) is not None:
        yield from (mono(one.to_ndarray()) for one in av.AudioResampler("fltp").resample(frame))
