import logging
from pathlib import Path

import pytest
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from autodeploy.compile import storage
from autodeploy.frontend.edits import transformers_is_patched
from autodeploy.transforms import Report
from support.engines import assert_follows, edit_json, exactly, small_model, start
from support.vocabularies import SIZE


@pytest.fixture(scope="module")
def entry(llama_folder, tmp_path_factory):
    """The name and content of the cache's file for `llama_folder`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTODEPLOY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        start(llama_folder).shutdown()
    (file,) = folder.glob("*.safetensors")
    return file.name, file.read_bytes()


@pytest.fixture
def cached(entry, tmp_path, monkeypatch):
    file = tmp_path / "cache" / entry[0]
    file.parent.mkdir()
    file.write_bytes(entry[1])
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(file.parent))
    return file


def compiles(folder, **options):
    """Whether starting compiles the model. Either way, it must compute what the folder now holds."""
    with start(folder, **options) as llm:
        assert_follows(AutoModelForCausalLM.from_pretrained(folder), llm, lengths=(9,), new_tokens=2)
    return "Export the graph" in llm.startup_seconds


def test_new_weights_and_engine_limits_need_no_compiling(cached, own_llama_folder):
    small_model("llama", seed=1, vocab_size=SIZE).save_pretrained(own_llama_folder)
    assert not compiles(own_llama_folder, max_batch_size=3, kv_cache_config={"tokens_per_block": 4})


def test_an_edited_config_is_compiled_again(cached, own_llama_folder):
    edit_json(own_llama_folder / "config.json", rms_norm_eps=0.1)
    assert compiles(own_llama_folder)
    assert not compiles(own_llama_folder)


def test_patched_modelling_code_neither_reads_nor_writes_the_cache(cached, entry, llama_folder, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert compiles(llama_folder)
    assert [file.read_bytes() for file in cached.parent.glob("*.safetensors")] == [entry[1]]


class OwnLlama(modeling_llama.LlamaForCausalLM):
    pass


@pytest.mark.parametrize(
    "edit",
    [
        lambda patch: patch.setattr(modeling_llama.LlamaRotaryEmbedding, "__init__", lambda self: None),
        lambda patch: patch.setattr(
            modeling_llama.LlamaRotaryEmbedding, "compute_default_rope_parameters", staticmethod(lambda: None)
        ),
        lambda patch: patch.setattr(modeling_llama, "LlamaForCausalLM", OwnLlama),
        lambda patch: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x),
        lambda patch: patch.setitem(modeling_llama.ROPE_INIT_FUNCTIONS, "linear", lambda: None),
        lambda patch: patch.setitem(MODEL_FOR_CAUSAL_LM_MAPPING._extra_content, LlamaConfig, OwnLlama),
    ],
)
def test_other_patches_are_noticed(edit, monkeypatch):
    assert not transformers_is_patched("llama")
    edit(monkeypatch)
    assert transformers_is_patched("llama")


def test_edited_eos_ids_take_effect(cached, own_llama_folder):
    edit_json(own_llama_folder / "generation_config.json", eos_token_id=[2, 50])
    with start(own_llama_folder) as llm:
        params = exactly(3, logit_bias={50: 100})
        assert llm.generate([3], params).outputs[0].token_ids == [50] * 3
        params.ignore_eos = False
        assert llm.generate([3], params).outputs[0].token_ids == [50]


def test_a_truncated_file_is_replaced(cached, llama_folder):
    cached.write_bytes(cached.read_bytes()[:-100])
    assert compiles(llama_folder)
    assert not compiles(llama_folder)


@pytest.mark.parametrize(("old", "new"), [(b"paged_attention", b"paged_attentiom"), (b"\x00\x00\x80\x3f", b"\0\0\0\0")])
def test_a_changed_byte_in_the_graph_or_a_constant_is_noticed(cached, old, new):
    assert old in cached.read_bytes()
    cached.write_bytes(cached.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match="damaged"):
        storage.load(cached)


def test_changed_modelling_code_is_compiled_again(cached, llama_folder):
    model = storage.load(cached)
    files = {Path(file).name: file for file in model.code_stamps}
    assert {"configuration_llama.py", "modeling_rope_utils.py", "masking_utils.py"} < files.keys()
    model.code_stamps[files["modeling_llama.py"]] = "another digest"
    storage.save(model, cached)
    assert compiles(llama_folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"compile_cache": False},
        {"verify_passes": True},
        {"max_seq_len": 64},
        {"transforms": {"fuse_residual": False}},
        {"transforms": [lambda gm: Report("mine")]},
        {"model_kwargs": {"use_cache": False}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_shape_the_graph_do_not_use_the_entry(cached, llama_folder, options):
    assert compiles(llama_folder, **options)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_only_a_warning(cached, llama_folder, monkeypatch, caplog):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(cached / "below a file"))
    with caplog.at_level(logging.WARNING, "autodeploy"):
        assert compiles(llama_folder)
    assert "cannot be written" in caplog.text


def test_a_saved_model_loads_as_it_was(cached, tmp_path):
    model = storage.load(cached)
    storage.save(model, tmp_path / "copy")
    copy = storage.load(tmp_path / "copy")
    assert (str(copy.body), str(copy.head), copy.recipes) == (str(model.body), str(model.head), model.recipes)
    torch.testing.assert_close(copy.constants, model.constants, rtol=0, atol=0)
