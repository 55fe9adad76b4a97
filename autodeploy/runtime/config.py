"""What the runtime is given: a program, and the limits to run it within."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops import CacheLayout
from autodeploy.custom_ops.cross import EncoderInfo

_MIN_LOGIT_ROWS = 256  # prompt logprobs advance by the rows that sampling leaves free

Planner = Callable[[np.ndarray, np.ndarray, int | None, Tensor], bool]
"""For kernels that plan on the host: `(positions, rows, num_singles, page_table)` to whether a graph may run the step.

`num_singles` is None for a step with no room for tiles.
"""


@dataclass(frozen=True)
class Program:
    body: Callable[..., Sequence[Tensor]]
    """`(input_ids, position_ids, step, caches) -> values`, for every token."""
    token_axes: Sequence[int]
    """Of each value. The axes before it have size 1."""
    head: Callable[..., Tensor]
    """`(*values) -> logits`, for the tokens that need them."""
    kernel_for: Callable[[Any], Callable[..., Tensor]]
    """Gives the implementation of each op that the sampler calls."""
    cache_layout: CacheLayout
    vocab_size: int
    logits_width: int
    """The tokens that can be generated: at most `vocab_size`."""
    device: torch.device
    encoder: Callable[..., object] | None = None
    """`(*inputs, caches, spans, slots)`, which writes its results to the caches."""
    encoder_info: EncoderInfo | None = None


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    page_size: int = 16
    reuse_prefixes: bool = True
    step_timeout_s: float = 3600.0
    overlap: bool = False
    """Prepare each step while the one before it runs."""
    padded_sizes: Sequence[int] = ()
    """Batch sizes that decode steps are padded to. With none, no step is padded."""
    capture: bool = False
    """Replay each padded size from a CUDA graph."""
    max_encoder_len: int = 0
    max_encoder_tokens: int = 0
    """The positions of an encoder's result, for one input and for all those of one step."""
    max_draft_len: int = 0
    max_drafting_batch_size: int = 0
    """With more sequences running, none is drafted for."""

    @property
    def max_logit_rows(self) -> int:
        return min(max(self.max_batch_size, _MIN_LOGIT_ROWS), self.max_num_tokens)
