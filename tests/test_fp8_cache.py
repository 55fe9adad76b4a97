"""Engines with an FP8 cache, against transformers with its keys and values rounded."""

from unittest import mock

import pytest
import torch

from autodeploy import UnsupportedModelError
from autodeploy.custom_ops.quantised import FP8
from support.engines import assert_follows, small_model, start
from support.kinds import CHUNKED, compiling

IN_FP8 = CHUNKED | {"kv_cache_config": {"tokens_per_block": 2, "dtype": "fp8"}, "device": "cpu"}


@pytest.mark.parametrize("model_type", ["gemma3_text", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_only_keys_and_values_are_rounded(model_type):
    model, attend = small_model(model_type), torch.nn.functional.scaled_dot_product_attention

    def rounding(q, k, v, *args, **kwargs):
        return attend(q, k.to(FP8).float(), v.to(FP8).float(), *args, **kwargs)

    with compiling() as compiled, start(model, **IN_FP8) as llm:
        model.set_attn_implementation("sdpa")
        with pytest.raises(AssertionError):
            assert_follows(model, llm, lengths=(23,), new_tokens=1)
        with mock.patch("transformers.integrations.sdpa_attention.torch", wraps=torch) as its_torch:
            its_torch.nn.functional.scaled_dot_product_attention, its_torch.Tensor = rounding, torch.Tensor
            assert_follows(model, llm, lengths=(1, 9, 23), new_tokens=3)
    layout = compiled[0].cache_layout
    assert layout.token_bytes == layout.depth * layout.layers[0].kv_heads * 2 * layout.layers[0].key_size


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "reason"), [("mamba", "no keys or values"), ("deepseek_v32", "select_keys")])
def test_what_cannot_use_it_is_refused(model_type, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        start(small_model(model_type), **IN_FP8)
