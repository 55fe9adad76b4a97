"""What the engine needs to know of a model besides its graph."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from autodeploy.errors import OptionError
from autodeploy.weights.checkpoint import Checkpoint, open_checkpoint

QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""Where ModelOpt, AutoGPTQ and AutoAWQ describe a checkpoint whose config.json does not."""
CONFIG_FILES = ("config.json", "generation_config.json", *QUANTISATION_FILES)


@dataclass(frozen=True)
class ModelSource:
    """A model, and the options that change how transformers builds it."""

    model: Any
    """A folder as a `Path`, or a loaded transformers model."""
    dtype: torch.dtype | None = None
    """None keeps the checkpoint's."""
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    random_weights: bool = False
    quantization: str | None = None
    """What to quantise plain weights to."""

    @property
    def folder(self) -> Path | None:
        return self.model if isinstance(self.model, Path) else None


def open_weights(source: ModelSource) -> Checkpoint:
    if source.random_weights:
        return {}
    if source.folder is not None:
        return open_checkpoint(source.folder)
    if not isinstance(source.model, torch.nn.Module):
        raise OptionError(f"model must be an id, a folder or a transformers model, not {type(source.model).__name__}.")
    return dict(source.model.named_parameters())


@dataclass(frozen=True)
class ModelInfo:
    vocab_size: int
    context_length: int | None
    eos_token_ids: tuple[int, ...]
    dtype: torch.dtype
    quantization: str | None = None
    """The method of a checkpoint that comes quantised, then `+fp8` if other weights are rounded on loading."""

    def resolve_length(self, max_seq_len: int | None, default_limit: int) -> int:
        if max_seq_len is None:
            return min(self.context_length or default_limit, default_limit)
        if self.context_length and max_seq_len > self.context_length:
            raise OptionError(
                f"max_seq_len={max_seq_len} exceeds the model's context. Use at most {self.context_length}."
            )
        return max_seq_len
