"""Checkpoints are unpacked on the device, while the kernels compile."""

import pytest

from autodeploy.check import check
from support import quantisers as q
from support.engines import small_model

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}


@pytest.mark.parametrize(
    ("model_type", "writer", "options"),
    [
        ("llama", q.gptq(128, seed_of=len), {"dtype": "float32"}),
        ("qwen3_moe", q.awq(), {"dtype": "float16"}),
        ("qwen3_moe", q.gptq(16, seed_of=q.by_input), {}),
        ("llama", q.compressed_int4(), {}),
        ("llama", q.modelopt(), {}),
        ("mixtral", q.block_fp8(128, 128), {}),
        ("gpt_oss", q.mxfp4(), {}),
        ("mixtral", None, {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}}),
    ],
    ids=["gptq", "awq", "act-order", "compressed", "modelopt", "block", "mxfp4", "on-loading"],
)
def test_it_passes_check(model_type, writer, options, tmp_path):
    model, layers = small_model(model_type, **SIZES), r".*experts\.(gate_up|down)_proj"
    for parameter in model.parameters():
        parameter.data /= 2 if parameter.ndim > 1 else 1  # it is four times as wide as it was initialised for
    if writer:
        q.save_quantised(model, tmp_path, writer, layers if model_type == "gpt_oss" else q.LAYERS)
    else:
        model.save_pretrained(tmp_path)
    small = {"max_batch_size": 16, "max_num_tokens": 512, "dtype": "bfloat16", "verbose": False}
    result = check(tmp_path, prompt_length=100, **small | options)
    assert result.passed, result.comparisons
