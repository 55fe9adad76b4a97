import collections
import json
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from autodeploy import SamplingParams
from autodeploy.cli import main
from support.engines import PATIENCE_S, edit_json, start

KEY = "model.layers.1.mlp.up_proj.weight"


def run(*arguments):
    """What the command exits with. Any exception but an exit, which would print a traceback, fails the test."""
    with pytest.raises(SystemExit) as exit:
        main([*map(str, arguments)])
    return exit.value.code


def assert_refused(arguments, *phrases):
    message = run(*arguments)
    assert message.startswith("Error: ") and "\n" not in message
    assert all(phrase in message for phrase in phrases), message


def test_it_prints_each_prompt_with_its_completion_and_phases_go_to_stderr(llama_folder, capsys):
    prompts = ["the cat", "ok"]
    with start(llama_folder) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=5))
    assert run(llama_folder, "--prompt", "the cat", "--prompt=ok", "--max_tokens=5", "--dtype=float32") == 0
    out, err = capsys.readouterr()
    assert out == "\n".join(f"{result.prompt}{result.outputs[0].text}\n" for result in results)
    assert "Load the weights" in err and "Ready in" in err


def test_flags_win_over_the_config_file(llama_folder, tmp_path):
    (config := tmp_path / "options.yaml").write_text("max_batch_size: 0\nstep_timeout_s: 1e3\n")
    assert_refused([llama_folder, "--config", config], "max_batch_size must be")
    assert run(llama_folder, "--config", config, "--max-batch-size=2", "--chat", "--max-tokens=1") == 0


def change_weights(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def replace_weights(folder, name, write):
    (folder / "model.safetensors").unlink()
    write(folder / name)


def index_of(weight_map):
    def write(path):
        path.write_text(json.dumps({"weight_map": weight_map}))

    return lambda folder: replace_weights(folder, "model.safetensors.index.json", write)


def pickled(content, cut=0):
    def write(path):
        torch.save(content, path)
        truncate(path, cut)

    return lambda folder: replace_weights(folder, "pytorch_model.bin", write)


def truncate(path, count):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) - count])


def config_of(model_type, **fields):
    return lambda folder: AutoConfig.for_model(model_type, **fields).save_pretrained(folder)


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


DAMAGE = {
    "no config": (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    "broken config": (lambda folder: truncate(folder / "config.json", 9), "config.json"),
    "invalid config": (config_with(num_attention_heads=7), "config is invalid"),
    "unknown model type": (config_with(model_type="novel"), "does not know the model_type 'novel'"),
    "remote code": (config_with(model_type="novel", auto_map={"AutoConfig": "a.B"}), "trust_remote_code"),
    "quantised": (config_with(quantization_config={"quant_method": "hqq"}), "quantised (hqq)"),
    "encoder": (config_of("bert", architectures=["BertForMaskedLM"]), "BertForMaskedLM is not a causal"),
    "detector": (config_of("detr"), "not a causal language model"),
    "classifier": (config_with(architectures=["LlamaForSequenceClassification"]), "not a causal language model"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "skip_loading_weights"),
    "missing tensor": (lambda folder: change_weights(folder, **{KEY: None}), f"no tensor for {KEY}"),
    "misshapen tensor": (lambda folder: change_weights(folder, **{KEY: torch.ones(2)}), f"{KEY} has shape (2,)"),
    "truncated tensor": (lambda folder: truncate(folder / "model.safetensors", 9), "model.norm.weight is cut short"),
    "empty weights": (lambda folder: (folder / "model.safetensors").write_bytes(b""), "Download it again"),
    "missing shard": (index_of({KEY: "gone.safetensors"}), "gone.safetensors, which is missing"),
    "shard outside": (index_of({KEY: "../other.safetensors"}), "inside the model's folder"),
    "index is a list": (index_of([KEY]), "must map each tensor"),
    "index of numbers": (index_of({KEY: 1}), "must map each tensor"),
    "pickled object": (pickled({KEY: collections.UserDict()}), "could run code"),
    "pickled list": (pickled([torch.ones(2)]), "tensors by name"),
    "truncated pickle": (pickled({KEY: torch.ones(99)}, cut=50), "Download it again"),
    "text for a pickle": (
        lambda folder: replace_weights(folder, "pytorch_model.bin", lambda path: path.write_text("hello")),
        "pytorch_model.bin",
    ),
    "broken tokenizer": (lambda folder: truncate(folder / "tokenizer.json", 9), "Cannot load a tokenizer"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
    "eos as text": (lambda folder: edit_json(folder / "generation_config.json", eos_token_id="</s>"), "eos_token_id"),
}


@pytest.mark.parametrize(("damage", "phrase"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_folder(own_llama_folder, damage, phrase):
    damage(own_llama_folder)
    assert_refused([own_llama_folder], phrase)


def test_a_path_that_is_no_folder(llama_folder):
    assert_refused([llama_folder / "absent"], "There is no folder")
    assert_refused([llama_folder / "config.json"], "is a file")


def answered(kind, status):
    return kind("refused", response=Mock(status_code=status, headers={}))


@pytest.mark.parametrize(
    ("error", "phrases"),
    [
        (answered(errors.RepositoryNotFoundError, 404), ["not a folder or a model on the Hub", "Check the id"]),
        (answered(errors.GatedRepoError, 403), ["is gated", "hf auth login"]),
        (answered(errors.RevisionNotFoundError, 404), ["no revision 'v2'"]),
        (answered(errors.RemoteEntryNotFoundError, 404), ["no config.json on the Hub"]),
        (errors.LocalEntryNotFoundError("No route\nto the Hub"), ["Cannot download", "the connection"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_id_that_the_hub_refuses(monkeypatch, error, phrases):
    def refuse(*arguments, **options):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert_refused(["some/model", "--revision=v2"], "some/model", *phrases)


def test_too_little_memory(llama_folder, monkeypatch):
    monkeypatch.setattr("autodeploy.runtime.memory.free_bytes", lambda device: 1000)
    assert_refused([llama_folder, "--device=cpu"], "No memory is left for the cache", "Free some")
    monkeypatch.setattr("autodeploy.sizing.free_bytes", lambda device: 1000)
    assert_refused([llama_folder, "--device=cpu"], "The weights take", "Free some memory")


def test_bad_options(llama_folder, tmp_path, capsys):
    (config := tmp_path / "options.yaml").write_text("max_batchsize: 2\n")
    assert_refused([llama_folder, "--config", config], "Did you mean 'max_batch_size'")
    for content, phrase in (("[1, 2]", "`name: value`"), ("a: [", "Cannot read"), ("model: x", "'model'")):
        config.write_text(content)
        assert_refused([llama_folder, "--config", config], phrase)
    assert_refused([llama_folder, "--config", tmp_path / "absent"], "Cannot read")
    assert_refused([llama_folder, "--temperature=nan"], "temperature must be")
    assert_refused([llama_folder, "--dtype=bflaot16"], "Did you mean 'bfloat16'")
    assert_refused([llama_folder, "--prompt="], "The prompt is empty")
    capsys.readouterr()
    assert run(llama_folder, "--max-token=3") == 2 and "No such option" in capsys.readouterr().err


@pytest.mark.slow
def test_the_process_prints_one_message_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "autodeploy", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE_S)
    assert (process.returncode, process.stdout) == (1, "")
    assert "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith(f"Error: {tmp_path} has no config.json")
