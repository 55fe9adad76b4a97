"""The forms that a model comes in."""

import copy
import itertools
import json
import math
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from autodeploy import ModelLoadError, OptionError, UnsupportedModelError
from autodeploy.frontend.config import load_config
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.frontend.key_mapping import checkpoint_recipes
from autodeploy.frontend.skeleton import build_skeleton
from support.engines import assert_follows, edit_json, exactly, random_prompts, small_model, start, token_ids


def assert_loads(model, source, **options):
    with start(source, **options) as llm:
        assert_follows(model, llm, lengths=(2, 20), new_tokens=3)


def test_shards_of_a_mixture_whose_keys_are_not_its_parameters(tmp_path):
    model = small_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2 and index.keys() - model.state_dict().keys()
    assert_loads(model, tmp_path)

    key = next(key for key in index if ".experts.3." in key)
    save_file({k: v for k, v in load_file(tmp_path / index[key]).items() if k != key}, tmp_path / "rest")
    (tmp_path / "rest").replace(tmp_path / index[key])
    with pytest.raises(ModelLoadError, match=f"no tensor {key}"):
        start(tmp_path)


def test_tied_embeddings(tmp_path):
    model = small_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert_loads(model, tmp_path)


def test_an_old_checkpoint_without_the_base_models_prefix_or_return_dict(tmp_path):
    model = small_model("gpt2")
    model.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", return_dict=False)
    save_file(model.transformer.state_dict(), tmp_path / "model.safetensors")
    assert_loads(model, tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights(own_llama_folder, shards):
    folder, model = own_llama_folder, AutoModelForCausalLM.from_pretrained(own_llama_folder)
    state = model.state_dict()
    files = {key: f"part{n % shards}.bin" if shards > 1 else "pytorch_model.bin" for n, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(open_weights(ModelSource(folder)), state, rtol=0, atol=0)


@pytest.mark.slow
def test_a_bfloat16_checkpoint_is_widened(tmp_path):
    small_model("llama").bfloat16().save_pretrained(tmp_path)
    assert_loads(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), tmp_path)


def test_a_loaded_model_is_compiled_with_its_changes_and_then_left_alone():
    model = small_model("llama").train()
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    original = copy.deepcopy(model).eval()
    with start(model) as llm:
        assert model.training and model.config._attn_implementation == "eager"
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        model.lm_head.weight.data.zero_()
        assert_follows(original, llm, lengths=(9,))


def test_model_kwargs_change_the_config(llama_folder):
    changes = {"num_hidden_layers": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    assert_loads(AutoModelForCausalLM.from_pretrained(llama_folder, **changes), llama_folder, model_kwargs=changes)


def config_of(folder, stated, changes):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | stated))
    return load_config(ModelSource(folder, model_kwargs=changes))


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stated",
    [
        {"rope_theta": 5e5, "rope_scaling": None},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e5}},
    ],
)
def test_rope_settings_apply_under_either_name_and_keep_the_base(tmp_path, stated, name):
    given = {"type": "linear", "factor": 4.0}
    rope = config_of(tmp_path, stated, {name: given}).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 4.0, 5e5)
    assert given == {"type": "linear", "factor": 4.0}
    rope = config_of(tmp_path, stated, {name: None}).rope_parameters
    assert (rope["rope_type"], rope["rope_theta"]) == ("default", 5e5)


def test_rope_settings_apply_to_one_kind_of_layer(tmp_path):
    stated = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    rope = config_of(tmp_path, stated, {"rope_parameters": {"sliding_attention": {"rope_theta": 5.0}}}).rope_parameters
    assert (rope["sliding_attention"]["rope_theta"], rope["full_attention"]["factor"]) == (5.0, 8.0)


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("llama", {"num_hiden_layers": 1}, "Did you mean 'num_hidden_layers'"),
        ("llama", {"torch_dtype": "bfloat16"}, "Use the option dtype"),
        ("gemma3", {"text_config": {"num_hiden_layers": 1}}, "Did you mean 'num_hidden_layers'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "full_attention"),
        ("qwen2", {"sliding_window": 8}, "sliding_window=8 has no effect"),
    ],
)
def test_model_kwargs_are_never_ignored(tmp_path, model_type, changes, words):
    with pytest.raises(OptionError, match=words):
        config_of(tmp_path, {"model_type": model_type}, changes)


@pytest.mark.parametrize(("model_type", "own_name"), [("gpt2", "n_positions"), ("kimi_linear", "model_max_length")])
def test_model_kwargs_take_either_name_of_a_field(tmp_path, model_type, own_name):
    for in_file, given in itertools.product([own_name, "max_position_embeddings"], repeat=2):
        assert config_of(tmp_path, {"model_type": model_type, in_file: 99}, {given: 77}).max_position_embeddings == 77


def test_model_kwargs_that_act_through_another_field(tmp_path):
    untied = {"tie_word_embeddings": False}
    for stated in ({}, untied):
        assert not config_of(tmp_path, {"model_type": "t5"} | stated, untied).scale_decoder_outputs
    stated = {"model_type": "llava", "text_config": {"model_type": "llama", "rope_theta": 5e5}}
    config = config_of(tmp_path, stated, {"text_config": {"rope_theta": 1e6}})
    assert config.text_config.rope_parameters["rope_theta"] == 1e6
    with pytest.raises(OptionError, match="has no effect"):
        config_of(tmp_path, {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 5e5}}, {"rope_theta": 1e6})


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model.layers.1.self_attn.q_proj.bias", 1.0, "gives that layer no bias"),
        ("lm_head.bias", 1.0, "gives that layer no bias"),
        ("model.layers.1.self_attn.q_norm.weight", 1.0, "no place in a llama model"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", 1.0, "no place in a llama model"),
        ("model.layers.1.self_attn.q_proj.bias", 0.0, None),
        ("model.layers.1.self_attn.rotary_emb.inv_freq", 1.0, None),
        ("model.layers.2.eh_proj.weight", 1.0, None),
        ("value_head.weight", 1.0, None),
    ],
)
def test_a_tensor_that_a_layer_would_lose_is_refused(llama_folder, key, value, words):
    checkpoint = open_weights(source := ModelSource(llama_folder)) | {key: torch.full((64,), value)}
    model = build_skeleton(source, checkpoint)
    with pytest.raises(UnsupportedModelError, match=f"{key}.*{words}") if words else nullcontext():
        assert checkpoint_recipes(model, checkpoint, list(model.state_dict())).keys() == model.state_dict().keys()


def test_model_kwargs_may_switch_off_a_part_that_the_checkpoint_has(tmp_path):
    small_model("llama", num_hidden_layers=1, attention_bias=True).save_pretrained(tmp_path)
    changes = {"attention_bias": False}
    assert_loads(AutoModelForCausalLM.from_pretrained(tmp_path, **changes), tmp_path, model_kwargs=changes)


def test_the_file_of_weights_that_the_config_names(own_llama_folder):
    save_file({"chosen": torch.ones(1)}, own_llama_folder / "other.safetensors")
    edit_json(own_llama_folder / "config.json", transformers_weights="other.safetensors")
    assert list(open_weights(ModelSource(own_llama_folder))) == ["chosen"]
    edit_json(own_llama_folder / "config.json", transformers_weights="../other.safetensors")
    with pytest.raises(ModelLoadError, match="inside the model's folder"):
        open_weights(ModelSource(own_llama_folder))


def test_skip_loading_weights_gives_sane_repeatable_output_from_a_config_alone(tmp_path):
    small_model("mixtral").config.save_pretrained(tmp_path)
    runs = []
    for _ in range(2):
        with start(tmp_path, skip_loading_weights=True) as llm:
            runs.append(llm.generate(random_prompts(5, 5, 5, 5), exactly(12, logprobs=0)))
    assert token_ids(runs[0]) == token_ids(runs[1])
    assert len({token for tokens in token_ids(runs[0]) for token in tokens}) > 12
    assert all(-12 * math.log(256) < result.outputs[0].cumulative_logprob < -12 for result in runs[0])


@pytest.mark.parametrize("model", [None, 3, torch.nn.Linear(2, 2)], ids=lambda model: type(model).__name__)
def test_anything_else_is_refused(model):
    with pytest.raises(OptionError, match="an id, a folder or a transformers model"):
        start(model)
