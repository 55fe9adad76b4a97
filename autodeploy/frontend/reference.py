"""transformers' own logprobs, to compare ours with."""

import gc
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.seq2seq import logits_of
from autodeploy.frontend.skeleton import load_config, model_class, quiet_transformers

_MEMORY_SHARE = 0.7


def reference_logprobs(
    source: ModelSource,
    device: torch.device,
    attentions: Sequence[str],
    cases: Sequence[tuple[list[int], torch.Tensor, torch.Tensor | None]],
    advance: Callable[[int], None],
) -> list[list[torch.Tensor]]:
    """For each attention that the model has, and each (tokens, wanted, encoder input) case: the logprobs of `wanted`.

    `wanted` has a line for each position. Layers that do not fit on the device are brought to it one at a time.
    """
    memory: dict[Any, int] = {"cpu": int(psutil.virtual_memory().available * _MEMORY_SHARE)}
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        memory = {device.index: int(torch.cuda.mem_get_info(device)[0] * _MEMORY_SHARE), **memory}
    with quiet_transformers(), tempfile.TemporaryDirectory() as offload_folder, torch.no_grad():
        config = load_config(source)
        model = model_class(config, source.trust_remote_code).from_pretrained(
            source.folder,
            config=config,
            dtype=source.dtype,
            trust_remote_code=source.trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
            device_map="sequential",
            max_memory=memory,
            offload_folder=offload_folder,
        )
        results = []
        for attention in attentions:
            if attention == "sdpa" and not (model._supports_sdpa and model._can_set_attn_implementation()):
                continue
            model.set_attn_implementation(attention)
            results.append([_logprobs(model, device, *case, advance) for case in cases])
    return results


def _logprobs(
    model: Any,
    device: torch.device,
    tokens: list[int],
    wanted: torch.Tensor,
    source: torch.Tensor | None,
    advance: Callable[[int], None],
) -> torch.Tensor:
    ids = torch.tensor([tokens], device=device)
    if source is None:
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    else:
        logits = logits_of(model, ids, source[None].to(device, model.dtype if source.is_floating_point() else None))[0]
    advance(1)
    return logits.float().log_softmax(-1).gather(1, wanted.to(logits.device)).cpu()
