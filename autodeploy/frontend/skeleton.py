"""Builds the model from its own source, with stand-ins that take no memory in place of its parameters."""

import copy
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from autodeploy.errors import ModelLoadError, OptionError, UnsupportedModelError, first_line
from autodeploy.frontend.config import load_config
from autodeploy.frontend.info import ModelInfo, ModelSource
from autodeploy.frontend.rotary import stretched_context
from autodeploy.frontend.schemes import method_of, quantisation_of, stated_settings
from autodeploy.weights.checkpoint import Checkpoint, read_json

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its advice is about calls that we make, not the user."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(level)


def model_class(config: Any, trust_remote_code: bool) -> Any:
    """What builds the model, or None. A multimodal model is built whole, and only what text reaches is then loaded."""
    own_classes = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    if config.is_encoder_decoder:  # as a causal LM, it would be its decoder alone
        if (
            "AutoModelForSeq2SeqLM" in own_classes
            or type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        ):
            return transformers.AutoModelForSeq2SeqLM
        speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        return transformers.AutoModelForSpeechSeq2Seq if speech else None
    custom_code = "AutoModelForCausalLM" in own_classes
    if custom_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    stated = (getattr(transformers, name, None) for name in config.architectures or () if name.endswith("ForCausalLM"))
    return next((kind for kind in stated if kind is not None and kind.config_class is type(config)), None)


def _require_causal_lm(config: Any, class_names: list[str], known: bool) -> None:
    classes = [getattr(transformers, name, None) for name in class_names]
    generates = not classes or any(kind is None or kind.can_generate() for kind in classes)
    if not generates or not known:
        name = class_names[0] if class_names else config.model_type
        raise UnsupportedModelError(
            f"{name} is not a causal language model, nor an encoder-decoder for text or speech. Give one of those."
        )


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    # Not a meta tensor: those lose constants, and leave their device in the graph.
    return nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)


def _checkpoint_dtype(config: Any, checkpoint: Checkpoint) -> torch.dtype:
    stored = (tensor.dtype for tensor in checkpoint.values() if tensor.ndim > 1)
    return next((dtype for dtype in (config.dtype, *stored) if dtype in _DTYPES), torch.float32)


def build_skeleton(source: ModelSource, checkpoint: Checkpoint) -> Any:
    """The model in eval mode, on the CPU. Its buffers are real, and its parameters are all zero."""
    model = _hollow_copy(source) if source.folder is None else _from_config(source, checkpoint)
    model.config.return_dict = True
    return model


def _from_config(source: ModelSource, checkpoint: Checkpoint) -> Any:
    config = load_config(source)
    quantisation_of(config)  # refuses an unknown format
    kind = model_class(config, source.trust_remote_code)
    _require_causal_lm(config, config.architectures or [], known=kind is not None)
    is_auto = hasattr(kind, "from_config")
    build = (
        functools.partial(kind.from_config, trust_remote_code=source.trust_remote_code)
        if is_auto
        else kind._from_config
    )
    dtype = source.dtype or _checkpoint_dtype(config, checkpoint)
    try:
        with init_empty_weights(include_buffers=False):
            model = build(config, dtype=dtype, attn_implementation="eager")
    except Exception as error:
        raise ModelLoadError(f"transformers cannot build this model from its config: {first_line(error)}") from error
    kept_wide = model._get_dtype_plan(dtype)
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, _stand_in(parameter.shape, _planned(kept_wide, f"{path}.{name}", parameter.dtype)))
    return model.eval()


def _planned(kept_wide: dict[str, torch.dtype], name: str, otherwise: torch.dtype) -> torch.dtype:
    """`from_pretrained` keeps some parameters in float32, such as those whose results would overflow float16."""
    return next((own for glob, own in kept_wide.items() if re.search(glob.replace("*", ".*"), name)), otherwise)


def _require_plain(model: Any) -> None:
    """A quantiser has put layers of its own in a loaded model, or tensors of its own in its layers."""
    packed = (p for p in model.parameters() if p.element_size() == 1 or type(p.data) is not torch.Tensor)
    if settings := stated_settings(model.config):
        how = method_of(settings if isinstance(settings, dict) else settings.to_dict())
    elif (odd := next(packed, None)) is not None:
        how = str(odd.dtype) if odd.element_size() == 1 else type(odd.data).__name__
    else:
        return
    raise UnsupportedModelError(
        f"This model is quantised ({how}) and already loaded, which is not supported. Give its id or folder instead."
    )


def _hollow_copy(source: ModelSource) -> Any:
    """A copy of the user's own object, so that their changes to it are compiled and ours do not reach it."""
    model = source.model
    if not isinstance(model, transformers.PreTrainedModel):
        raise OptionError(f"model must be an id, a folder or a transformers model, not {type(model).__name__}.")
    if source.model_kwargs:
        raise OptionError("model_kwargs cannot change a model that is already built. Give its id or folder instead.")
    _require_causal_lm(model.config, [type(model).__name__], known=True)
    _require_plain(model)
    if not source.random_weights and any(parameter.is_meta for parameter in model.parameters()):
        raise ModelLoadError("This model has weights that are offloaded or not loaded. Give its id or folder instead.")
    own, dtype = model.dtype, source.dtype or model.dtype
    if dtype not in _DTYPES:
        raise OptionError(f"The model is in {own}. Set dtype to bfloat16, float16 or float32.")
    kept_wide = {} if dtype == own else model._get_dtype_plan(dtype)
    replacements: dict[int, Any] = {
        id(p): _stand_in(p.shape, _planned(kept_wide, name, dtype) if p.dtype == own else p.dtype)
        for name, p in model.named_parameters()
    }
    for buffer in model.buffers():
        converted = buffer.dtype == own and own != torch.float32  # float32 buffers, such as frequencies, stay exact
        replacements[id(buffer)] = buffer.detach().to("cpu", dtype if converted else buffer.dtype, copy=True)
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:  # as pruning leaves; deepcopy refuses them
            replacements[id(value)] = value.detach().cpu()
    try:
        return copy.deepcopy(model, replacements).eval()
    except Exception as error:
        raise ModelLoadError(
            f"This model cannot be copied: {first_line(error).rstrip('.')}. Remove that from it, or give its folder."
        ) from error


def describe(model: Any, source: ModelSource) -> ModelInfo:
    config = model.config.get_text_config()
    stated = [getattr(model.generation_config, "eos_token_id", None)]
    if source.folder is not None and (file := source.folder / "generation_config.json").is_file():
        stated.append(read_json(file).get("eos_token_id"))
    embedding = model.get_input_embeddings().weight
    eos = [token for ids in stated if ids is not None for token in (ids if isinstance(ids, list | tuple) else [ids])]
    if not all(isinstance(token, int) for token in eos):
        raise ModelLoadError(f"The model's eos_token_id must be token ids, not {eos!r:.60}. Correct its config.")
    lengths = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions", "max_seq_len")
    )
    return ModelInfo(
        vocab_size=len(embedding),
        context_length=stretched_context(model) or next((x for x in lengths if isinstance(x, int) and x > 0), None),
        eos_token_ids=tuple(sorted({token for token in eos if 0 <= token < len(embedding)})),
        dtype=embedding.dtype,
        quantization=quantisation.method if (quantisation := quantisation_of(model.config)) else None,
    )
