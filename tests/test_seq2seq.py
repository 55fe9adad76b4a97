"""Encoder-decoder models, against transformers. They run on the default device."""

import asyncio
import copy

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import autodeploy
from autodeploy import EngineError, ModelLoadError, OptionError, SamplingParams, UnsupportedModelError
from autodeploy.bench.backends import closing, load_backend
from autodeploy.bench.load import Driver, Load
from autodeploy.bench.protocol import Request, Setup
from autodeploy.check import check
from autodeploy.explain import explain
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.skeleton import build_skeleton
from autodeploy.runtime.sources import EncoderInput
from support.engines import Gate, edit_json, eventually, exactly, random_prompts, small_model, start, token_ids
from support.seq2seq import assert_follows_encoder, assert_scores, logits_after, random_inputs, tiny_seq2seq

PADDED = {
    "max_num_tokens": 32,
    "max_batch_size": 4,
    "cuda_graph_config": {},
    "kv_cache_config": {"tokens_per_block": 4},
}
TIGHT = PADDED | {
    "max_num_tokens": 80,
    "max_seq_len": 200,
    "kv_cache_config": {"tokens_per_block": 4, "max_tokens": 180},
}


def saved(factory, model_type, **generation):
    model, folder = tiny_seq2seq(model_type, depth=2), factory.mktemp(model_type)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    if model_type == "bart":  # as bart-large-cnn does, it stores its tied weights under a name that none is tied to
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    return model, folder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    model, folder = saved(tmp_path_factory, "whisper")
    with start(folder, **TIGHT) as llm:
        yield model, llm, folder


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    model, folder = saved(tmp_path_factory, "bart", forced_bos_token_id=7, forced_eos_token_id=None, num_beams=4)
    with start(folder, **PADDED) as llm:
        yield model, llm, folder


def encoded_by(llm, action):
    before = llm.stats().encoded_inputs
    action()
    return llm.stats().encoded_inputs - before


def test_features_and_texts_equal_transformers(whisper, bart):
    for model, llm, _ in (whisper, bart):
        assert_follows_encoder(model, llm)


@pytest.mark.slow
def test_a_relative_bias_also_from_the_compile_cache(tmp_path_factory):
    model, folder = saved(tmp_path_factory, "t5")
    for options in ({}, PADDED):
        with start(folder, **options) as llm:
            assert_follows_encoder(model, llm)
    assert "Export the graph" not in llm.startup_seconds


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["marian", "m2m_100", "umt5", "t5gemma"])
def test_family(model_type, tmp_path):
    """A table that the checkpoint leaves out; counted positions; a bias for each layer; RoPE, windows and soft caps."""
    model = tiny_seq2seq(model_type, depth=2)
    model.save_pretrained(tmp_path)
    with start(tmp_path, **PADDED, verify_passes=model_type == "m2m_100") as llm:
        assert_follows_encoder(model, llm)
        padded = [5, 1, 0, 9, 1, 8]
        assert_scores(model, padded, llm.generate([[4, 4], padded], exactly(3, logprobs=2))[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")
@pytest.mark.parametrize("model_type", ["t5", "whisper"])
def test_triton_kernels(model_type):
    """Without a GPU, they run under Triton's interpreter."""
    model = tiny_seq2seq(model_type, depth=1)
    with start(model, attn_backend="triton", max_num_tokens=32, max_batch_size=2, cuda_graph_config={}) as llm:
        assert_follows_encoder(model, llm, sources=(2, 29), prompts=(27, 1), new_tokens=2)


@pytest.mark.slow
def test_torch_compile_compiles_once_for_all_sizes(whisper):
    (model, _, folder), counters = whisper, torch._dynamo.utils.counters
    with start(folder, **TIGHT, compile_backend="torch-compile") as llm:
        at_start = counters["stats"]["unique_graphs"]
        assert_follows_encoder(model, llm)
    assert counters["stats"]["unique_graphs"] == at_start


def test_the_decoder_starts_as_the_generation_config_says(bart):
    (model, llm, _), (prompt,) = bart, random_prompts(9)
    result = llm.generate(prompt, SamplingParams(max_tokens=5))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, num_beams=1)[0].tolist()
    assert result.prompt_token_ids == [2, 7] and llm.encoder.unapplied == ("num_beams",)
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected


def test_a_prefix_is_not_reused_for_another_clip(whisper):
    (model, llm, _), (prompt,) = whisper, random_prompts(30)
    clips = random_inputs(llm, 0, 0, seed=1)
    given, hits = list(map(EncoderInput, clips)), []

    def a_b_a():
        for index in (0, 1, 0):
            result = llm.generate({"encoder_input": given[index], "prompt_token_ids": prompt}, exactly(3, logprobs=2))
            assert_scores(model, clips[index], result)
            hits.append(result.cached_tokens)

    assert encoded_by(llm, a_b_a) == 2
    assert hits == [0, 0, 28]


def test_equal_texts_and_several_outputs_share_the_encoder(bart):
    (model, llm, _), (prompt,) = bart, random_prompts(13, seed=5)

    def generate():
        for result in llm.generate([prompt, prompt], exactly(4, n=3, temperature=1, logprobs=1)):
            assert_scores(model, prompt, result)

    assert encoded_by(llm, generate) == 1


def test_preempted_and_evicted_inputs_are_encoded_again(whisper):
    model, llm, _ = whisper
    clips, before = random_inputs(llm, *[0] * 3, seed=2), llm.stats()
    lengths = (190, 190, 5)
    results = llm.generate([{"encoder_input": x} for x in clips], [exactly(n, logprobs=1) for n in lengths])
    for clip, result in zip(clips, results, strict=True):
        assert_scores(model, clip, result)
    after = llm.stats()
    assert after.preemptions > before.preemptions and after.pages_in_use == 0


def test_features_are_copied_when_submitted_and_freed_when_cancelled(whisper):
    (model, llm, _), gate = whisper, Gate()
    clips = random_inputs(llm, 0, 0, seed=3)
    held = llm.generate_async({"encoder_input": clips[0]}, exactly(50, logits_processor=gate))
    gate.wait()
    buffer = clips[1].double().numpy().copy()
    handle = llm.generate_async({"encoder_input": buffer}, exactly(2, logprobs=1))
    buffer.fill(0)
    held.abort()
    gate.open()
    assert_scores(model, clips[1], handle.result())
    eventually(lambda: llm.stats().pages_in_use == 0)


def test_features_that_are_not_numbers_fail_only_their_request(whisper):
    model, llm, _ = whisper
    (clip,) = random_inputs(llm, 0, seed=4)
    bad, good = (llm.generate_async({"encoder_input": x}, exactly(3, logprobs=1)) for x in (clip * np.nan, clip))
    with pytest.raises(EngineError, match="NaN"):
        bad.result()
    assert_scores(model, clip, good.result())


def test_bad_prompts(whisper, bart):
    features = torch.zeros(8, 74)
    for llm, prompt, message in [
        (whisper[1], [5, 6], r"features of shape \(8, 74\)"),
        (whisper[1], {"encoder_input": features.T}, r"not \(74, 8\)"),
        (whisper[1], {"encoder_input": features.long()}, "floating-point"),
        (whisper[1], {"encoder_input": features, "prompt_token_ids": []}, "is empty"),
        (whisper[1], {"encoder_input": features, "prompt_token_ids": [256]}, "token id 256"),
        (whisper[1], {"encoder_input": features, "prompt_token_ids": [5] * 200}, "decoder's .*max_seq_len allows 200"),
        (bart[1], [5] * 33, "encoder takes at most 32.*raise max_num_tokens"),
        (bart[1], [], "is empty"),
        (bart[1], {"encoder_input": [256]}, "token id 256"),
        (bart[1], {"encoder_input": features}, "integer token ids"),
        (bart[1], {"encoder_input": [5], "promt": "x"}, "keys are"),
    ]:
        with pytest.raises(OptionError, match=message):
            llm.generate(prompt if prompt else [prompt])
    (long,) = random_prompts(40)
    cut = bart[1].generate([long], exactly(3, truncate_prompt_tokens=32))
    assert token_ids(cut) == token_ids(bart[1].generate([long[-32:]], exactly(3)))


@pytest.mark.slow
def test_a_start_outside_the_vocabulary_is_refused(tmp_path):
    tiny_seq2seq("t5", depth=1).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", decoder_start_token_id=256)
    with pytest.raises(ModelLoadError, match="Correct its generation config"):
        start(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_float16_overflows_are_clamped(model_type):
    """One model tests for them with `where`, and the other with `if`."""
    model = tiny_seq2seq(model_type, depth=1).half()
    if model_type == "t5":
        model.encoder.block[0].layer[0].SelfAttention.o.weight.data[0] *= 1e5
    (prompt,) = random_prompts(12)
    assert logits_after(model, prompt, [0]).isfinite().all()
    with start(model, dtype="float16") as llm:
        assert_scores(model, prompt, llm.generate(prompt, exactly(3, logprobs=2)), tolerance=0.03)


def test_a_loaded_model_keeps_in_float32_what_would_overflow_float16():
    skeleton = build_skeleton(ModelSource(tiny_seq2seq("t5", depth=1), torch.float16), {})
    layer = skeleton.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_the_benchmark_runs_the_encoder_in_transformers_too(bart):
    (_, llm, folder), prompts = bart, random_prompts(3, 11)
    with closing(load_backend("transformers")(Setup("bart", str(folder), {"device": "cpu"}, 64, False))) as backend:
        for _ in range(2):
            run = Driver(backend, 60, keep_outputs=True).run([Request(x, 4) for x in prompts], Load())
            records = asyncio.run(run).records
            assert [record.token_ids for record in records] == token_ids(llm.generate(prompts, exactly(4)))


@pytest.mark.slow
def test_the_cache_and_the_weights_can_be_fp8(bart):
    """Rounding changes the result far less than another input does."""
    (model, _, folder), (own, other, prompt) = bart, random_prompts(20, 3, 40)
    with start(folder, quantization="fp8", kv_cache_config={"dtype": "fp8"}) as llm:
        result = llm.generate({"encoder_input": own, "prompt_token_ids": prompt}, exactly(1, prompt_logprobs=0))
    ours = torch.tensor(
        [x[token].logprob for x, token in zip(result.outputs[0].prompt_logprobs[1:], prompt[1:], strict=True)]
    )
    near, far = (
        (logits_after(model, x, prompt).log_softmax(-1)[range(39), prompt[1:]] - ours).abs().mean()
        for x in (own, other)
    )
    assert 0 < near < far / 5


def doing_more_on_overflow(module, inputs, output):
    return output * 0 if torch.isinf(output).any() else output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "dtype", "reason"),
    [
        (lambda module, inputs, output: output - output.mean(1, keepdim=True), "float32", "mixes tokens"),
        (lambda module, inputs, output: output * 2 if output.shape[1] > 20 else output, "float32", "encoder_length"),
        (doing_more_on_overflow, "float16", "does more than clamp"),
    ],
)
def test_an_encoder_that_cannot_be_packed_is_refused(bart, hook, dtype, reason):
    model = copy.deepcopy(bart[0])
    model.get_encoder().layers[0].fc2.register_forward_hook(hook)
    with pytest.raises(UnsupportedModelError, match=reason):
        start(model, dtype=dtype)


@pytest.mark.slow
def test_an_encoder_whose_result_is_shorter_than_stated_is_refused(whisper):
    model = copy.deepcopy(whisper[0])
    model.get_encoder().layer_norm.register_forward_hook(lambda module, inputs, output: output[:, :20])
    with pytest.raises(UnsupportedModelError, match=r"encoder_attn attends to 20 keys for each input .* implies 37"):
        start(model)


@pytest.mark.slow
def test_other_refusals(bart):
    assert "runs on one device" in explain(bart[2], world_size=2, device="cpu", verbose=False).refusal
    with pytest.raises(UnsupportedModelError, match="`input_values` of any length"):
        start(tiny_seq2seq("moonshine"))
    with start(small_model("llama")) as llm, pytest.raises(OptionError, match="has no encoder"):
        llm.generate({"encoder_input": [5], "prompt_token_ids": [5]})


@pytest.mark.slow
def test_check_explain_and_export(whisper, bart):
    for _, _, folder in (whisper, bart):
        assert check(folder, sequences=3, prompt_length=20, dtype="float32", verbose=False).passed
        explanation = explain(folder, verbose=False)
        assert not explanation.refusal and "paged_cross_attention" in str(explanation)
    ids, source = (torch.tensor([x]) for x in random_prompts(5, 9))
    logits = autodeploy.export(bart[2])(ids, torch.arange(5)[None], source, torch.arange(9)[None])
    torch.testing.assert_close(logits[0], logits_after(bart[0], source[0], ids[0].tolist()))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_trained_model_says_what_transformers_says(name):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    texts = ["translate English to German: The house is wonderful.", "summarize: " + "The dog ran far away. " * 30]
    with start(name) as llm:
        params = SamplingParams(max_tokens=12)
        for text, result in zip(texts, llm.generate(texts, params), strict=True):
            expected = model.generate(**llm.tokenizer(text, return_tensors="pt"), max_new_tokens=12)[0]
            assert result.outputs[0].token_ids == expected[1:].tolist()
            assert result.outputs[0].text == llm.tokenizer.decode(expected, skip_special_tokens=True)
        continued = llm.generate({"encoder_input": texts[0], "prompt": "Das Haus"}, params)
        assert continued.outputs[0].text.startswith(" ist ")
