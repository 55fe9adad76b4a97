"""How an encoder-decoder model is called for export, and what its config says of its encoder."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import ModelLoadError, UnsupportedModelError
from autodeploy.frontend.info import ModelSource
from autodeploy.transforms.graph import shape
from autodeploy.weights.checkpoint import read_json

_MAX_TEXT_TOKENS = 65_536
_EXAMPLE_TOKENS, _EXAMPLE_BATCH = 11, 3
_UNAPPLIED = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
}
"""Each with the value at which it does nothing."""


def describe_encoder(model: Any, source: ModelSource) -> EncoderInfo:
    """Its `length` is what the config states."""
    try:
        model.get_input_embeddings()
    except NotImplementedError:
        raise UnsupportedModelError("Cannot compile this model: its decoder has no single table of tokens.") from None
    encoder = model.get_encoder()
    config, settings = getattr(encoder, "config", model.config), _generation_settings(model, source)
    if model.main_input_name == "input_ids":
        stated = (getattr(config, f"max_{name}position_embeddings", None) for name in ("encoder_", ""))
        length = min(next((x for x in stated if isinstance(x, int) and x > 0), _MAX_TEXT_TOKENS), _MAX_TEXT_TOKENS)
        table = next(module for module in encoder.modules() if isinstance(module, nn.Embedding))
        unapplied = tuple(name for name, idle in _UNAPPLIED.items() if settings.get(name) not in (None, idle))
        return EncoderInfo(None, torch.int64, length, table.num_embeddings, start_ids(settings), unapplied)
    if not all(hasattr(config, name) for name in ("num_mel_bins", "max_source_positions")):
        raise UnsupportedModelError(
            f"Cannot compile this model: its encoder takes `{model.main_input_name}` of any length. "
            "An encoder must take token ids, or features of one fixed size."
        )
    strides = math.prod(module.stride[0] for module in encoder.modules() if isinstance(module, nn.Conv1d))
    length = config.max_source_positions
    return EncoderInfo((config.num_mel_bins, length * strides), model.dtype, length, 0, start_ids(settings))


def _generation_settings(model: Any, source: ModelSource) -> dict[str, Any]:
    """From where `from_pretrained` would read them."""
    stated = model.generation_config.to_dict()
    if source.folder is None:
        return stated
    if (file := source.folder / "generation_config.json").is_file():
        return {"decoder_start_token_id": stated.get("decoder_start_token_id")} | read_json(file)
    return read_json(source.folder / "config.json") | {k: value for k, value in stated.items() if value is not None}


def start_ids(stated: dict[str, Any]) -> tuple[int, ...]:
    """The decoder's start, and the token that is forced after it."""
    start = stated.get("decoder_start_token_id")
    ids = (stated.get("bos_token_id") if start is None else start, stated.get("forced_bos_token_id"))
    if not isinstance(ids[0], int) or not isinstance(ids[1], int | None):
        raise ModelLoadError(
            f"The model's decoder_start_token_id and forced_bos_token_id must be token ids, not {ids!r:.60}. "
            "Correct its generation config."
        )
    return tuple(token for token in ids if token is not None)


def decoder_vocab_size(gm: GraphModule, encoder: EncoderInfo) -> int:
    size = shape(gm.graph.output_node().all_input_nodes[0])[-1]
    if not all(0 <= token < size for token in encoder.start_ids):
        raise ModelLoadError(
            f"The decoder is to start with the tokens {list(encoder.start_ids)}, but its ids run from 0 to {size - 1}. "
            "Correct its generation config."
        )
    return size


def example_inputs(encoder: EncoderInfo) -> list[tuple[Tensor, int]]:
    """Each with its dynamic axis."""
    if encoder.features:
        return [(torch.zeros(_EXAMPLE_BATCH, *encoder.features, dtype=encoder.dtype), 0)]
    return [(torch.full((1, _EXAMPLE_TOKENS), 3), 1), (torch.arange(_EXAMPLE_TOKENS)[None], 1)]


def logits_of(model: Any, input_ids: Tensor, encoder_input: Tensor) -> Tensor:
    """The model counts its own positions. The results for a batch of features become one sequence."""
    if encoder_input.is_floating_point():
        encoded = model.get_encoder()(encoder_input)
        encoded.last_hidden_state = encoded.last_hidden_state.flatten(0, 1)[None]
        given = {"encoder_outputs": encoded}
    else:
        given = {"input_ids": encoder_input, "attention_mask": torch.ones_like(encoder_input)}
    mask = torch.ones_like(input_ids)
    return model(**given, decoder_input_ids=input_ids, decoder_attention_mask=mask, use_cache=False).logits
