"""A transcription's result, and the forms that it is written in."""

import html
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

from autodeploy.validation import choice

FORMATS = ("text", "json", "srt", "vtt")


@dataclass(frozen=True, slots=True)
class Segment:
    start: float
    end: float
    """In seconds from the start of the audio."""
    text: str
    """With the space before it, if the language has one."""
    token_ids: list[int] = field(repr=False)
    """With its timestamps, which count from the start of its window."""
    avg_logprob: float = field(repr=False)
    no_speech_prob: float = field(repr=False)
    """Of its window."""
    temperature: float = field(repr=False)
    truncated: bool = field(default=False, repr=False)
    """A loop or the token limit ended it, so that speech up to `end` may be missing."""


@dataclass(frozen=True, slots=True)
class Transcript:
    """A snapshot. Until it is finished, `text` can be ahead of `segments`. Neither is ever taken back."""

    text: str = ""
    language: str | None = None
    """None if it was not given, and no speech has been heard."""
    language_probability: float | None = None
    """None unless it was detected."""
    segments: list[Segment] = field(default_factory=list)
    duration: float = 0.0
    """The seconds of audio that are done."""
    finish_reason: Literal["stop", "cancelled"] | None = None
    text_diff: str = field(default="", repr=False, compare=False)
    """What is new since the stream's previous result."""

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def as_dict(self) -> dict[str, Any]:
        """In the shape of OpenAI's `verbose_json`."""
        segments = [_described(index, segment) for index, segment in enumerate(self.segments)]
        return {"text": self.text, "language": self.language, "duration": self.duration, "segments": segments}

    def format(self, name: str) -> str:
        """The content of a text, json, srt or vtt file."""
        if choice("format", name, FORMATS) in ("text", "json"):
            return (self.text if name == "text" else json.dumps(self.as_dict(), ensure_ascii=False)) + "\n"
        cues, point = [], "," if name == "srt" else "."
        for number, segment in enumerate(self.segments, 1):
            text = " ".join(segment.text.split())  # an empty line, or an arrow, would end the cue
            text = html.escape(text, quote=False) if name == "vtt" else re.sub("-{2,}>", "->", text)
            times = f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"
            cues.append(f"{number}\n" * (name == "srt") + f"{times}\n{text}\n\n")
        return "WEBVTT\n\n" * (name == "vtt") + "".join(cues)


def _described(index: int, segment: Segment) -> dict[str, Any]:
    data = segment.text.encode()
    return {
        "id": index,
        "seek": round(100 * segment.start),
        **{name: getattr(segment, name) for name in ("start", "end", "text")},
        "tokens": segment.token_ids,
        **{name: getattr(segment, name) for name in ("temperature", "avg_logprob", "no_speech_prob", "truncated")},
        "compression_ratio": len(data) / len(zlib.compress(data)),
    }


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
