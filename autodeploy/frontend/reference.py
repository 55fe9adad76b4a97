"""transformers' own logprobs, to compare ours with."""

import gc
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch

from autodeploy.frontend.config import load_config
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.frontend.key_mapping import checkpoint_recipes
from autodeploy.frontend.quantised import dequantising_recipes
from autodeploy.frontend.rounding import round_cache, round_products
from autodeploy.frontend.schemes import forget_settings, quantisation_of
from autodeploy.frontend.seq2seq import logits_of
from autodeploy.frontend.skeleton import build_skeleton, model_class, quiet_transformers
from autodeploy.weights.loading import load_weights
from autodeploy.weights.recipes import Recipe, Stored

_MEMORY_SHARE = 0.7


def rounds_inputs(source: ModelSource) -> bool:
    """Whether an engine rounds the inputs of any of the model's products to FP8."""
    with quiet_transformers():
        quantisation = quantisation_of(load_config(source))
    schemes = (scheme for _, scheme in quantisation.rules if scheme) if quantisation else ()
    return bool(source.quantization) or any(scheme.form.rounds_inputs for scheme in schemes)


def reference_logprobs(
    source: ModelSource,
    device: torch.device,
    attentions: Sequence[str],
    cases: Sequence[tuple[list[int], torch.Tensor, torch.Tensor | None]],
    advance: Callable[[int], None],
    *,
    fp8_products: bool = False,
    fp8_cache: bool = False,
) -> list[list[torch.Tensor]]:
    """For each attention that the model has, and each (tokens, wanted, encoder input) case: the logprobs of `wanted`.

    `wanted` has a line for each position. Layers that do not fit on the device are brought to it one at a time.
    A quantised checkpoint's values stand in for its weights. The model rounds to FP8 only where it is told to.
    """
    memory: dict[Any, int] = {"cpu": int(psutil.virtual_memory().available * _MEMORY_SHARE)}
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        memory = {device.index: int(torch.cuda.mem_get_info(device)[0] * _MEMORY_SHARE), **memory}
    with quiet_transformers(), tempfile.TemporaryDirectory() as offload_folder, torch.no_grad():
        config, folder, recipes = load_config(source), source.folder, {}
        if quantisation_of(config):
            recipes = _write_dequantised(source, folder := Path(offload_folder, "plain"))
        forget_settings(config)
        model = model_class(config, source.trust_remote_code).from_pretrained(
            folder,
            config=config,
            dtype=source.dtype,
            trust_remote_code=source.trust_remote_code,
            attn_implementation="eager",
            experts_implementation="eager",
            device_map="sequential",
            max_memory=memory,
            offload_folder=offload_folder,
        )
        if fp8_products:
            round_products(model, recipes, on_loading=bool(source.quantization))
        if fp8_cache:
            round_cache(model)
        results = []
        for attention in attentions:
            if attention == "sdpa" and not (model._supports_sdpa and model._can_set_attn_implementation()):
                continue
            model.set_attn_implementation(attention)
            results.append([_logprobs(model, device, *case, advance) for case in cases])
    return results


def _write_dequantised(source: ModelSource, folder: Path) -> dict[str, Recipe]:
    """A plain copy of the model, written a tensor at a time. Returns the recipes of the model's parameters."""
    assert source.folder is not None
    model = build_skeleton(source, checkpoint := open_weights(source))
    quantised, parts = dequantising_recipes(model, checkpoint)
    plain = {key: Stored(tuple(x.shape), x.dtype, key) for key, x in checkpoint.items() if key not in parts}
    folder.mkdir()
    for code in source.folder.glob("*.py"):
        shutil.copyfile(code, folder / code.name)
    files: dict[str, str] = {}
    for key, recipe in (plain | quantised).items():
        files[key] = f"{len(files)}.safetensors"
        tensors = load_weights({key: recipe}, checkpoint, {}, torch.device("cpu"))
        safetensors.torch.save_file(tensors, folder / files[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(model.config.to_json_string())
    return checkpoint_recipes(model, checkpoint, ())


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
