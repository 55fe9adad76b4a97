import random

import pytest
from transformers import AutoTokenizer

from autodeploy.compile.saved_tokenizer import SavedTokenizer, find_tokenizer
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource
from support import vocabularies
from support.engines import edit_json


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def find(folder):
    return find_tokenizer(ModelSource(folder), None, use_cache=True)


def assert_saved_equals_transformers(folder):
    assert not isinstance(find(folder), SavedTokenizer)
    saved, reference = find(folder), AutoTokenizer.from_pretrained(folder)
    text = f" {vocabularies.random_text(random.Random(0), 200)}{reference.eos_token} the  end\n"
    for special in (False, True):
        ids = saved.encode(text, special, False)
        assert ids == reference.encode(text, add_special_tokens=special)
        assert saved.backend_tokenizer.decode(ids, special) == reference.backend_tokenizer.decode(ids, special)
    assert saved.eos_token_id == reference.eos_token_id and "whole" not in vars(saved)
    assert type(saved.whole) is type(reference) and saved.whole.chat_template == reference.chat_template
    assert saved.whole.encode(text) == reference.encode(text)


@pytest.mark.parametrize("split_special_tokens", [False, True])
@pytest.mark.parametrize("make", [vocabularies.byte_level, vocabularies.sentencepiece])
def test_it_equals_transformers(tmp_path, make, split_special_tokens):
    make().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", split_special_tokens=split_special_tokens)
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation)
    assert_saved_equals_transformers(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-14m"]
)
def test_real_tokenizers(name):
    assert_saved_equals_transformers(find_model(name, weights=False))


def test_edits_and_damage_are_noticed(tmp_path, cache):
    vocabularies.byte_level().save_pretrained(tmp_path)
    find(tmp_path)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert [isinstance(find(tmp_path), SavedTokenizer) for _ in range(2)] == [False, True]
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<pad>")
    assert find(tmp_path).eos_token_id == 0


def test_changes_to_the_whole_tokenizer_take_effect(tmp_path):
    vocabularies.byte_level().save_pretrained(tmp_path)
    find(tmp_path)
    saved = find(tmp_path)
    saved.whole.add_tokens(["<new>"])
    assert saved.backend_tokenizer.decode(ids := saved.encode("<new>", False, False)) == "<new>" and len(ids) == 1
