"""How audio is transcribed."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import OptionError
from autodeploy.validation import choice, flag, integer, number, require_known

TASKS = ("transcribe", "translate")
MAX_PROMPT_CHARACTERS = 8192


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions:
    """docs/audio.md describes each field."""

    language: str | None = None
    task: str = "transcribe"
    prompt: str | None = None
    timestamps: bool = True
    temperature: float = 0.0
    seed: int = 0
    no_speech_threshold: float | None = 0.6
    guard_loops: bool = True
    max_tokens: int | None = None
    max_duration_s: float | None = None
    sample_rate: int | None = None

    @classmethod
    def checked(cls, **given: Any) -> "TranscribeOptions":
        require_known("transcription option", given, cls)
        own = cls(**given)
        for name, text in (("language", own.language), ("prompt", own.prompt)):
            if not isinstance(text, str | None):
                raise OptionError(f"{name} must be text, not {text!r:.60}.")
        if own.prompt and len(own.prompt) > MAX_PROMPT_CHARACTERS:
            raise OptionError(f"The prompt has {len(own.prompt):,} characters. The limit is {MAX_PROMPT_CHARACTERS:,}.")
        if own.prompt and own.prompt.encode(errors="replace").decode() != own.prompt:
            raise OptionError("The prompt is not valid Unicode.")
        choice("task", own.task, TASKS)
        flag("timestamps", own.timestamps)
        flag("guard_loops", own.guard_loops)
        if own.no_speech_threshold is not None:
            number("no_speech_threshold", own.no_speech_threshold, 0, 1)
        if own.max_tokens is not None:
            integer("max_tokens", own.max_tokens, 1)
        if own.max_duration_s is not None:
            number("max_duration_s", own.max_duration_s, 0, 1e9, above_low=True)
        temperature, seed = number("temperature", own.temperature, 0, 2), integer("seed", own.seed, 0, 2**63)
        language = None if own.language in ("", "auto") else own.language
        return dataclasses.replace(own, language=language, temperature=temperature, seed=seed)
