"""What a benchmark backend is given, and what it gives back."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class Request(NamedTuple):
    """To be completed greedily, with `output_tokens` tokens."""

    input_ids: list[int]
    output_tokens: int
    task_id: int | str = 0

    @property
    def lengths(self) -> tuple[int, int]:
        return len(self.input_ids), self.output_tokens


class Chunk(NamedTuple):
    """What has arrived since the previous chunk. A request's chunks add up, so a late one may correct a count."""

    num_tokens: int
    token_ids: Sequence[int] = ()
    text: str = ""
    cached_tokens: int | None = None
    """Prompt tokens that were found in a prefix cache. None: not known."""
    stopped: bool = False
    """The output ended on `Setup.eos_id`."""


@dataclass(frozen=True)
class Setup:
    model: str
    """The name that the user gave."""
    path: str
    """The folder or Hub id to load."""
    options: dict[str, Any] = field(default_factory=dict)
    """From `--config` and the flags, under `LLM`'s names. Raise `OptionError` for one that you cannot honour."""
    max_seq_len: int | None = None
    """The longest request, prompt and output together, less what goes to an encoder. That option's default."""
    random_weights: bool = False
    streaming: bool = False
    detokenize: bool = False
    eos_id: int = -1
    """The only token that may end an output early. -1: none."""
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Facts:
    """What is really in force, as the engine tells it. None: not known."""

    version: str | None = None
    device: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    quantization: str | None = None
    speculation: str | None = None
    """The kind of speculative decoding. `stats()` then counts `drafts`, `drafted_tokens` and `accepted_tokens`."""
    random_weights: bool | None = None
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    kv_cache_fraction: float | None = None
    prefix_reuse: bool | None = None
    scheduling_policy: str | None = None
    tp_size: int = 1
    ep_size: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    """Anything else that shapes the result."""
    startup_s: dict[str, float] = field(default_factory=dict)
    """By phase."""


class Backend(Protocol):
    """Built as `Backend(setup)`, in a process of its own. It is ready for requests when that returns.

    It may also have `stats()`, which returns a dict of counters for `--iteration_log`.
    """

    facts: Facts

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Called for many requests at once, on one event loop, which it must not block.

        Raise to fail the request. When cancelled, stop working on it.
        """

    def close(self) -> None:
        """Release the engine."""
