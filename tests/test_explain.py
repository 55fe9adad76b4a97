import re

import pytest
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from autodeploy import NotEnoughMemoryError
from autodeploy.cli import main
from autodeploy.explain import explain
from autodeploy.runtime.memory import GIB
from support.engines import small_model, start


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain") / "<i>[bold]model"
    small_model("llama").config.save_pretrained(folder)
    return folder


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["explain", *map(str, arguments), "--device", "cpu"])
    return exit_info.value.code


def runners(result):
    return {choice.op: choice.runner for choice in result.kernels}


def test_the_command_needs_only_a_config_and_writes_one_page(config_only, tmp_path, capsys):
    assert run_command(config_only, "--diff", "--html", tmp_path / "page.html") == 0
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text(encoding="utf-8")
    assert printed.startswith(f"{config_only}: cpu, float32, torch kernels, torch-simple")
    assert re.search(r"match_rope +4 matched +model\.layers\.\{0-1\}\.self_attn", printed)
    assert re.search(r"torch reference +2 +model\.layers\.\{0-1\}\.self_attn +paged_attention \(RoPE\)", printed)
    assert re.search(r"Cache per token +512 B +exact", printed)  # 2 layers, keys and values, 2 heads of 16 floats
    assert re.search(r"^\+ \w+ = paged_attention\(", printed, re.MULTILINE)
    assert page.count("<svg") == 2 and "Tokens that fit" in page
    assert "&lt;i&gt;[bold]model" in page and not re.search(r"<i>|<script|<link|src=|href=|url\(", page)


def test_a_page_that_cannot_be_written_is_an_error(config_only, tmp_path):
    assert run_command(config_only, "--html", tmp_path / "absent" / "page.html").startswith("Error: Cannot write")


@pytest.mark.parametrize(
    "cache", [pytest.param({}, marks=pytest.mark.slow), {"max_tokens": 100, "tokens_per_block": 8}]
)
def test_the_plan_is_the_engines(cache):
    model, options = small_model("gemma2"), {"device": "cpu", "verbose": False, "kv_cache_config": cache}
    result = explain(model, **options)
    with start(model, **options) as llm:
        assert result.memory.num_pages == llm.stats().num_pages
    assert result.refusal is None and result.memory.layout.windows == [8, None]
    assert result.memory.num_tokens == (96 if cache else 64 * 256)
    tables = 2 * 256 * 16 * 4  # cos and sin
    assert result.memory.weight_bytes == pytest.approx(sum(p.nbytes for p in model.parameters()) + tables, abs=64)
    assert "256 B once it has left the windows" in repr(result)
    assert ("too small for one sequence" in repr(result)) == bool(cache)


def test_the_cache_gets_its_share_of_what_the_weights_leave(config_only, monkeypatch):
    for module in ("explain.memory", "runtime.memory", "sizing"):
        monkeypatch.setattr(f"autodeploy.{module}.free_bytes", lambda device: GIB // 256)
    plan = explain(config_only, device="cpu", kv_cache_config={"free_gpu_memory_fraction": 0.5}).memory
    assert plan.num_pages == (GIB // 256 - plan.weight_bytes - plan.step_bytes) // 2 // (16 * 512) - 1

    result = explain(config_only, device="cpu", model_kwargs={"vocab_size": 2**16})
    assert result.refusal.startswith("The weights take") and result.memory.num_tokens == 0 and result.kernels


@pytest.mark.slow
def test_a_draft_model_takes_its_share_of_the_memory(config_only, monkeypatch):
    for module in ("explain.memory", "runtime.memory", "sizing", "speculation"):
        monkeypatch.setattr(f"autodeploy.{module}.free_bytes", lambda device: GIB)
    drafting = {"decoding_type": "DraftTarget", "speculative_model": config_only}
    options = {"model_kwargs": {"intermediate_size": 2**18, "max_position_embeddings": 2**16}, "max_num_tokens": 64}
    result = explain(config_only, device="cpu", speculative_config=drafting, **options)
    plan, draft = result.memory, result.memory.draft
    left = GIB - plan.weight_bytes - plan.step_bytes - draft.weight_bytes
    pools = result.options.kv_cache_config.free_gpu_memory_fraction * left
    assert draft.cache_bytes >= 2**20 and plan.cache_bytes + draft.cache_bytes == pytest.approx(pools, abs=2**15)
    assert "Draft model's weights" in repr(result)


@pytest.mark.slow
def test_a_length_that_the_cache_cannot_hold_is_refused_as_the_engine_does(config_only):
    options = {"device": "cpu", "max_seq_len": 200, "kv_cache_config": {"max_tokens": 64}}
    with pytest.raises(NotEnoughMemoryError) as error:
        start(config_only, skip_loading_weights=True, skip_tokenizer_init=True, **options)
    assert explain(config_only, **options).refusal == str(error.value)


def test_kernels_follow_the_backends_and_the_transforms():
    model = small_model("qwen3_moe", norm_topk_prob=True)
    result = explain(model, attn_backend="triton", compile_backend="torch-compile", transforms={"fuse_routing": False})
    chosen = runners(result)
    assert {chosen[op] for op in ("paged_attention (norm, RoPE)", "moe (silu gated, residual)", "sample")} == {"triton"}
    assert (chosen["softmax"], chosen["topk"], chosen["embedding"]) == ("torch.compile", "torch.compile", "torch")
    assert "route" not in chosen and result.refusal is None


def test_an_op_that_its_kernel_refuses_is_marked(config_only):
    result = explain(config_only, attn_backend="triton", model_kwargs={"head_dim": 4096})
    assert runners(result)["paged_attention (RoPE)"] == "refused" and "attn_backend='torch'" in result.refusal


def test_a_refused_model_shows_what_matched_and_then_the_reason(tmp_path, capsys, monkeypatch):
    small_model("llama").config.save_pretrained(tmp_path)
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: x.cumsum(1))
    message = run_command(tmp_path, "--html", tmp_path / "page.html")
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text(encoding="utf-8")
    assert message.startswith("Error: Cannot compile this model:")
    assert re.search(r"match_attention +2 matched", printed) and "Memory" not in printed
    assert "Refused." in page and page.count("<svg") == 1


def test_a_model_that_does_not_export_has_only_the_reason():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model = small_model("llama")
    model.model.norm = Branching()
    result = explain(model)
    assert result.refusal.startswith("Cannot export this model") and not result.reports
    assert "Branching branches on the values of a tensor" in result.html()
