"""`check` passes quantised models, and still notices a fault in them."""

import pytest

from autodeploy.check import check
from autodeploy.custom_ops import cpu
from support import quantisers as q
from support.engines import small_model
from support.seq2seq import tiny_seq2seq

SMALL = {"sequences": 4, "prompt_length": 40, "verbose": False, "device": "cpu"}
FP8_CACHE = {"kv_cache_config": {"dtype": "fp8"}}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "writer", "options", "is_exact"),
    [
        ("gpt2", q.gptq(), {}, True),
        ("mixtral", q.awq(), {"dtype": "bfloat16"}, False),
        ("qwen3_moe", q.block_fp8(), {}, False),
        ("gpt2", None, {"quantization": "fp8"}, False),
        ("qwen3_next", None, {"quantization": "fp8", **FP8_CACHE}, False),
        ("llama", q.modelopt(), FP8_CACHE, False),
    ],
)
def test_it_passes_unless_the_scales_are_misread(model_type, writer, options, is_exact, tmp_path, monkeypatch):
    model = small_model(model_type)
    q.save_quantised(model, tmp_path, writer) if writer else model.save_pretrained(tmp_path)
    result = check(tmp_path, **SMALL, **options)
    assert result.passed and all((row.own_error is None) == is_exact for row in result.comparisons)
    scales = cpu._scales
    monkeypatch.setattr(cpu, "_scales", lambda matrix: 1.25 * scales(matrix))
    assert not check(tmp_path, **SMALL, **options).passed


def test_an_fp8_cache_alone(llama_folder):
    result = check(llama_folder, **SMALL, **FP8_CACHE)
    assert result.passed and all(row.error == pytest.approx(row.own_error, rel=0.2) for row in result.comparisons)


@pytest.mark.parametrize("model_type", ["t5", "whisper"])
def test_an_fp8_cache_of_an_encoders_results(model_type, tmp_path):
    tiny_seq2seq(model_type, depth=1).save_pretrained(tmp_path)
    result = check(tmp_path, **SMALL, **FP8_CACHE)
    assert result.passed and all(row.error == pytest.approx(row.own_error, rel=0.2) for row in result.comparisons)
