"""The errors that users see. Each message names what failed and the remedy."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class AutoDeployError(Exception):
    """Base of every error that autodeploy raises on purpose."""


class OptionError(AutoDeployError, ValueError):
    """An option or a request is invalid."""


class AudioError(OptionError):
    """A recording cannot be read."""

    results: Sequence[Any] = ()
    """From a call with several recordings: each one's transcript, or its own error."""


class ModelLoadError(AutoDeployError):
    """The model's files cannot be found or read."""


class UnsupportedModelError(AutoDeployError):
    """The model computes something that cannot be compiled correctly."""


class NotEnoughMemoryError(AutoDeployError, MemoryError):
    """The weights, the activations or the cache do not fit."""


class EngineError(AutoDeployError, RuntimeError):
    """The engine has failed or been shut down, or a request failed inside it."""

    results: Sequence[Any] = ()
    """From `generate` or `chat`: each prompt's result, or its own error."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> OptionError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known) or '(none)'}."
    return OptionError(f"Unknown {kind} {name!r}. {hint}")


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of our messages."""
    return next(iter(str(error).strip().splitlines()), "") or type(error).__name__
