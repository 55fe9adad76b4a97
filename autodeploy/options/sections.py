"""The options of `LLM` that have keys of their own."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autodeploy.errors import OptionError
from autodeploy.runtime.graphs import batch_sizes
from autodeploy.validation import choice, flag, integer, number, require_known

MAX_DRAFT_LEN = 32
MAX_DRAFTING_BATCH_SIZE = 128


@dataclass
class KvCacheConfig:
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    tokens_per_block: int = 16
    enable_block_reuse: bool = True
    dtype: str = "auto"

    def __post_init__(self) -> None:
        fraction = self.free_gpu_memory_fraction
        self.free_gpu_memory_fraction = number("free_gpu_memory_fraction", fraction, 0, 1, above_low=True)
        self.tokens_per_block = integer("tokens_per_block", self.tokens_per_block, 1, 1024)
        flag("enable_block_reuse", self.enable_block_reuse)
        if self.max_tokens is not None:
            self.max_tokens = integer("The cache's max_tokens", self.max_tokens, self.tokens_per_block)
        choice("cache dtype", self.dtype, ("auto", "fp8"))


@dataclass
class CudaGraphConfig:
    batch_sizes: list[int] | None = None
    max_batch_size: int | None = None
    enable_padding: bool = True

    def __post_init__(self) -> None:
        if not flag("enable_padding", self.enable_padding):
            raise OptionError("enable_padding=False is not supported: every step is padded to a graph's size.")

    def sizes(self, limit: int) -> list[int]:
        """Larger batches still replay a graph: that of the next token count."""
        if self.max_batch_size is not None:
            limit = min(limit, integer("The graphs' max_batch_size", self.max_batch_size, 1))
        if self.batch_sizes is None:
            return batch_sizes(limit)
        if not isinstance(self.batch_sizes, list | tuple) or not self.batch_sizes:
            raise OptionError(f"batch_sizes must be a list of integers, not {self.batch_sizes!r}.")
        return sorted({min(integer("A graph's batch size", size, 1), limit) for size in self.batch_sizes})


@dataclass
class SpeculativeConfig:
    decoding_type: str | None = None
    max_draft_len: int | None = None
    speculative_model: Any = None
    max_concurrency: int | None = None

    def __post_init__(self) -> None:
        if self.decoding_type is None:
            raise OptionError("speculative_config needs a decoding_type: 'NGram' or 'DraftTarget'.")
        has_model = choice("decoding_type", self.decoding_type, ("NGram", "DraftTarget")) == "DraftTarget"
        if has_model and not isinstance(self.speculative_model, str | os.PathLike | torch.nn.Module):
            raise OptionError(
                "'DraftTarget' needs a speculative_model: an id, a folder or a transformers model, "
                f"not {self.speculative_model!r:.60}."
            )
        if not has_model and self.speculative_model is not None:
            raise OptionError("'NGram' uses no speculative_model. Remove it, or use decoding_type 'DraftTarget'.")
        length = (5 if has_model else 7) if self.max_draft_len is None else self.max_draft_len
        self.max_draft_len = integer("max_draft_len", length, 1, MAX_DRAFT_LEN)
        if self.max_concurrency is not None:
            self.max_concurrency = integer("max_concurrency", self.max_concurrency, 1, MAX_DRAFTING_BATCH_SIZE)


def section(name: str, value: Any, kind: Any) -> Any:
    """A checked `kind` of our own, from a `kind`, a dict or None."""
    if isinstance(value, kind):
        return dataclasses.replace(value)
    if not isinstance(value := {} if value is None else value, Mapping):
        raise OptionError(f"{name} must be a dict or a {kind.__name__}, not {value!r:.60}.")
    require_known(f"{name} key", value, kind)
    return kind(**{key: item for key, item in value.items() if item is not None})
