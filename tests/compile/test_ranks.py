"""What each rank is given, and what it reads."""

import json
import re
from pathlib import Path

import pytest
import torch

import autodeploy.bench
from autodeploy.cli import main
from autodeploy.compile.cache import compile_models
from autodeploy.compile.model import Mesh
from autodeploy.explain import explain
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.progress import Phases
from autodeploy.weights.loading import load_weights
from autodeploy.weights.recipes import Stored
from support.engines import small_model


class Reads(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the elements of `checkpoint` that ops other than views are given."""

    def __init__(self, checkpoint):
        super().__init__()
        self.stores, self.count = {x.untyped_storage().data_ptr() for x in checkpoint.values()}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = (x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor))
        if not func.is_view:
            self.count += sum(x.numel() for x in tensors if x.untyped_storage().data_ptr() in self.stores)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("model_type", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_rank_reads_only_its_slices(model_type, tmp_path, monkeypatch):
    """One stores each expert apart, and the other interleaves gate and up. Both are converted as they load."""
    small_model(model_type, num_key_value_heads=4).bfloat16().save_pretrained(tmp_path)
    source = ModelSource(tmp_path, torch.float32)
    checkpoint = open_weights(source)
    *_, model = compile_models(source, checkpoint, Phases(False), mesh=Mesh(4, 2), use_cache=False)
    reads, fill = Reads(checkpoint), autodeploy.weights.loading._Cook.fill

    def counted(*arguments):
        with reads:
            return fill(*arguments)

    monkeypatch.setattr(autodeploy.weights.loading._Cook, "fill", counted)
    load_weights(model.recipes, checkpoint, model.constants, torch.device("cpu"))
    assert 0.25 <= reads.count / sum(x.numel() for x in checkpoint.values()) <= 0.27


def test_the_command_prints_the_plan_and_each_ranks_memory(tmp_path, capsys):
    small_model("qwen3_moe").config.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(tmp_path), "--device", "cpu", "--tp", "3", "--ep", "3"])
    printed = capsys.readouterr().out
    assert re.search(r"attention +2 +model\.layers\.\{0-1\}\.self_attn +1 / 1 / 2 of 4 heads, 1 of 2 KV heads", printed)
    assert re.search(r"experts +2 .* 3 / 3 / 2 of 8 experts", printed)
    assert re.search(r"product +2 +model\.layers\.\{0-1\}\.mlp\.gate +all, since its result goes to `route`", printed)
    assert "Collectives in a step: 1 all_reduce, 4 all_reduce_rms_norm, 1 all_gather" in printed
    assert len(re.findall(r"^[012] +[\d.]+ KiB +256 B", printed, re.MULTILINE)) == 3


@pytest.mark.slow
def test_llama_70b_plans_at_tp_8_without_weights(tmp_path):
    """Four of its 80 layers, at full width."""
    config = json.loads((Path(autodeploy.bench.__file__).parent / "models/llama-3.1-8b/config.json").read_text())
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    result = explain(tmp_path, tensor_parallel_size=8, dtype="bfloat16", device="cpu", max_seq_len=64, verbose=False)
    split = 2 * 128256 * 8192 + 4 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    whole = 9 * 8192 + 2 * 64 * 128  # norms, and RoPE's tables
    assert [rank.memory.weight_bytes for rank in result.ranks] == [2 * (split // 8 + whole) + 8] * 8  # and a first id
    assert {len(rank.collectives) for rank in result.ranks} == {1 + 2 * 4 + 1}


def test_weights_load_under_inference_mode():
    with torch.inference_mode():
        loaded = load_weights({"w": Stored((3,), torch.float32, "w")}, {"w": torch.ones(3)}, {}, torch.device("cpu"))
    assert loaded["w"].tolist() == [1, 1, 1]
