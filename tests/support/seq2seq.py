"""Tiny encoder-decoder models, and what an engine should make of them."""

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from support.engines import TOLERANCE, exactly, random_prompts
from support.tiny_models import randomize, tiny_config

TEXT_TYPES = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
SEQ2SEQ_TYPES = sorted({*TEXT_TYPES, *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES})
_DEPTHS = ("encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers")
_COMPOSED = {
    "encoder-decoder": (transformers.EncoderDecoderConfig, "roberta"),
    "speech-encoder-decoder": (transformers.SpeechEncoderDecoderConfig, "wav2vec2"),
}
_MAX_PARAMETERS = 10**8


def tiny_seq2seq(model_type, seed=0, depth=None, **changes):
    if model_type in _COMPOSED:
        kind, encoder = _COMPOSED[model_type]
        config = kind.from_encoder_decoder_configs(tiny_config(encoder, is_seq2seq=True), tiny_config("bert"))
    else:
        config = tiny_config(model_type, is_seq2seq=True)
    if depth or changes:
        fields = config.to_dict()
        config = type(config).from_dict(
            fields | {name: depth for name in _DEPTHS if depth and name in fields} | changes
        )
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    kind = transformers.AutoModelForSeq2SeqLM if model_type in TEXT_TYPES else transformers.AutoModelForSpeechSeq2Seq
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("Its config does not shrink")
    torch.manual_seed(seed)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    computed = {name: model.get_parameter(name).clone() for name in model._keys_to_ignore_on_save or ()}
    randomize(model, seed).load_state_dict(computed, strict=False)
    return model


def random_inputs(llm, *lengths, seed=0):
    """For the encoder: texts of these lengths, or as many features."""
    if not llm.encoder.features:
        return random_prompts(*lengths, seed=seed + 1)
    return list(torch.randn(len(lengths), *llm.encoder.features, generator=torch.Generator().manual_seed(seed)))


@torch.no_grad()
def logits_after(model, encoder_input, tokens):
    given, ids = torch.as_tensor(encoder_input)[None], torch.tensor([tokens])
    mask = {} if given.is_floating_point() else {"attention_mask": torch.ones_like(given)}
    mask["decoder_attention_mask"] = torch.ones_like(ids)
    return model(**{model.main_input_name: given}, **mask, decoder_input_ids=ids, use_cache=False).logits[0]


def assert_scores(model, encoder_input, result, tolerance=TOLERANCE):
    """Every logprob in `result` is that of transformers' `model`."""
    for output in result.outputs:
        tokens = result.prompt_token_ids + output.token_ids
        entries = [*(output.prompt_logprobs or [None] * len(result.prompt_token_ids)), *output.logprobs]
        reference = logits_after(model, encoder_input, tokens).float().log_softmax(-1)
        assert output.finish_reason == "length" and len(entries) == len(tokens)
        ours = [value.logprob for entry in entries for value in (entry or {}).values()]
        theirs = [float(reference[at - 1, token]) for at, entry in enumerate(entries) for token in entry or {}]
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def assert_follows_encoder(model, llm, sources=(1, 30, 5, 17), prompts=(1, 9, 40, 2), new_tokens=6, **tolerance):
    """In one batch, and again from the cached pages. `sources` and `prompts` are lengths."""
    inputs = random_inputs(llm, *sources)
    pairs = [{"encoder_input": x, "prompt_token_ids": y} for x, y in zip(inputs, random_prompts(*prompts), strict=True)]
    params = [exactly(new_tokens + n, temperature=1, seed=n, logprobs=2, prompt_logprobs=2) for n in range(len(pairs))]
    for results in (llm.generate(pairs, params), llm.generate(pairs, exactly(2, logprobs=2))):
        for given, result in zip(inputs, results, strict=True):
            assert_scores(model, given, result, **tolerance)
