import json
from fnmatch import fnmatch
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from autodeploy import ModelLoadError
from autodeploy.frontend.hub import find_model

INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
SMALL = {"config.json": "{}", "tokenizer.json": "", "chat_template.jinja": ""}
SHARDS = {"model.safetensors.index.json": INDEX, "one.safetensors": "", "two.safetensors": ""}
UNWANTED = {"tf_model.h5": "", "consolidated.safetensors": "", "onnx/config.json": "", "original/tokenizer.model": ""}


class FakeHub:
    def __init__(self, snapshot):
        self.snapshot, self.files, self.online = snapshot, {}, True

    def download(self, model, name, revision):
        if not (path := self.snapshot / name).exists():
            if not self.online:
                raise errors.LocalEntryNotFoundError("offline")
            if name not in self.files:
                raise errors.RemoteEntryNotFoundError("absent", response=Mock(headers={}))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.files[name])
        return str(path)

    def download_matching(self, model, revision, allow_patterns, ignore_patterns):
        assert revision == self.snapshot.name
        for name in self.files if self.online else ():
            if any(fnmatch(name, p) for p in allow_patterns) and not any(fnmatch(name, p) for p in ignore_patterns):
                self.download(model, name, revision)

    @property
    def fetched(self):
        return {str(path.relative_to(self.snapshot)) for path in self.snapshot.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "0123abcd")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download_matching)
    return hub


@pytest.mark.parametrize("weights", [{"model.safetensors": ""}, SHARDS, {"pytorch_model.bin": ""}], ids=min)
def test_only_one_form_of_the_weights_is_fetched_and_then_found_offline(hub, weights):
    hub.files = SMALL | UNWANTED | {"pytorch_model.bin": ""} | weights
    assert find_model("some/model") == hub.snapshot and hub.fetched == {*SMALL, *weights}
    hub.online = False
    assert find_model("some/model") == hub.snapshot


def test_an_adapter_beside_the_weights_is_not_left_out(hub):
    hub.files = SMALL | {"model.safetensors": "", "adapter_config.json": "{}"}
    with pytest.raises(ModelLoadError, match="holds an adapter"):
        find_model("some/model")


def test_weights_are_not_fetched_unless_wanted(hub):
    hub.files = SMALL | {"model.safetensors": ""}
    find_model("some/model", weights=False)
    assert hub.fetched == set(SMALL)
    hub.online = False
    with pytest.raises(ModelLoadError, match="Cannot download some/model: offline"):
        find_model("some/model")


def test_a_timeout_that_means_never_does_not_overflow(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub.files = SMALL
    find_model("some/model", weights=False)
    assert 24 * 86_400 < constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000
