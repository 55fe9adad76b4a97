import pytest
import torch
from torch import nn

import autodeploy
from autodeploy.custom_ops.rounding import round_to_fp8
from autodeploy.explain import explain
from autodeploy.transforms import match_moe, quantise_fp8
from support import quantisers as q
from support.engines import assert_follows, small_model, start


def export(module, x):
    return torch.export.export(module, (x,)).module()


@torch.no_grad()
def test_any_modules_graph_runs_with_rounded_weights():
    module, x = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.Linear(32, 2)), torch.randn(5, 64)
    report = quantise_fp8(gm := export(module, x))
    assert [site.module for site in report.matches] == ["0", "2"]
    assert [(site.module, site.reason) for site in report.misses] == [("3", "it has only 2 outputs, as a gate does")]
    got, plain = gm(x), module(x)
    for layer in (module[0], module[2]):
        scales = layer.weight.abs().amax(1, keepdim=True) / 448
        layer.weight.copy_((layer.weight / scales).to(torch.float8_e4m3fn).float() * scales)
    torch.testing.assert_close(got, module(x))
    assert not got.allclose(plain, atol=1e-4) and not quantise_fp8(gm).matches


def test_routers_and_the_head_stay():
    gm = autodeploy.export(small_model("qwen3_moe", num_local_experts=32))
    match_moe(gm)
    report = quantise_fp8(gm)
    assert len(report.matches) == 2 * (4 + 1)
    assert {site.module: site.reason for site in report.misses} == {
        "model.layers.0.mlp.gate": "it feeds a top-k choice",
        "model.layers.1.mlp.gate": "it feeds a top-k choice",
        "lm_head": "it is the head",
    }


@pytest.mark.parametrize("model_type", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_an_engine_keeps_the_codes(model_type, tmp_path, monkeypatch):
    model, compiled = small_model(model_type), q.watch_compiling(monkeypatch)
    model.save_pretrained(tmp_path)
    with start(tmp_path, device="cpu") as llm:  # its compiled model must not be taken for the quantised one
        assert_follows(model, llm, lengths=(5,), new_tokens=1)
    for name, parameter in model.named_parameters():
        if "proj" in name:
            parameter.data = round_to_fp8(parameter.data)
    options = {"quantization": "fp8", "device": "cpu", "dtype": "float32", "verbose": False}
    with start(tmp_path, **options) as llm:
        with pytest.raises(AssertionError, match="Not equal"):  # it rounds its inputs too
            assert_follows(model, llm, lengths=(9,), new_tokens=1)
        q.keep_inputs(monkeypatch)
        assert_follows(model, llm, lengths=(3, 15), new_tokens=2)
    (plain,), (packed,) = compiled
    saved = plain.weight_bytes - packed.weight_bytes
    assert q.packed_values(packed) == q.count_values(tmp_path) and 2.9 < saved / q.packed_values(packed) < 3
    explained = explain(tmp_path, **options)
    assert explained.memory.weight_bytes == packed.weight_bytes and "fp8, by row, FP8 inputs" in repr(explained)


@pytest.mark.slow
def test_verification_goes_on_from_the_rounded_weights():
    with start(small_model("llama"), quantization="fp8", verify_passes=True) as llm:
        assert llm.options.quantization == "fp8"
