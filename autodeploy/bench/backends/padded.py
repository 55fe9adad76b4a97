"""transformers' `generate` on one padded batch."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from autodeploy.bench.protocol import Request


def generate_padded(model: Any, requests: Sequence[Request], eos_id: int = -1, **hooks: Any) -> list[list[int]]:
    """The batch runs until its longest output is complete. `hooks` go to `generate`."""
    width = max(len(request.input_ids) for request in requests)
    ids, mask = torch.zeros(2, len(requests), width, dtype=torch.long)
    for row, request in enumerate(requests):
        ids[row, -len(request.input_ids) :] = torch.tensor(request.input_ids)
        mask[row, -len(request.input_ids) :] = 1
    # Replaced rather than passed, because unset fields would be filled from the model's own: its EOS and penalties.
    model.generation_config = GenerationConfig(
        max_new_tokens=max(request.output_tokens for request in requests),
        do_sample=False,
        pad_token_id=0,
        eos_token_id=None if eos_id < 0 else eos_id,
    )
    rows = model.generate(input_ids=ids.to(model.device), attention_mask=mask.to(model.device), **hooks)[:, width:]
    return [row[: request.output_tokens] for row, request in zip(rows.tolist(), requests, strict=True)]
