"""Tiny models, saved and loaded again, against transformers in float32. They run on the default device."""

import pytest
import torch

from autodeploy import custom_ops as ops
from support.engines import assert_follows, small_model, start
from support.kinds import CHUNKED, compiling, count

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt_neox"]
WINDOWS = {"mistral": {8}, "gemma2": {8, None}, "gemma3_text": {8, None}, "gpt_oss": {8, None}}
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "granitemoe", "olmoe", "deepseek_v3"]
ROPE = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "attention_factor": 1.3,
        "beta_fast": 4.0,
        "beta_slow": 0.5,
        "truncate": False,
    },
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}
VARIANTS = {
    "gemma2 with a soft cap of 1": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "qwen2_moe renormalised": ("qwen2_moe", {"norm_topk_prob": True}),
    "yarn with mscale": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e3,
                "factor": 8.0,
                "mscale": 0.7,
                "mscale_all_dim": 2.0,
            }
        },
    ),
    **{
        f"{kind} RoPE": ("llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 1e3, **keys}})
        for kind, keys in ROPE.items()
    },
}


@pytest.fixture
def compiled():
    with compiling() as models:
        yield models


@pytest.mark.parametrize("model_type", DENSE + MIXTURES)
def test_family(model_type, tmp_path, compiled):
    """The second engine starts from the compile cache."""
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    for options in ({}, CHUNKED):
        with start(tmp_path, **options) as llm:
            assert_follows(model, llm)
    assert "Export the graph" not in llm.startup_seconds
    assert set(compiled[0].cache_layout.windows) == WINDOWS.get(model_type, {None})
    mixtures = sum(hasattr(module, "experts") or hasattr(module, "router") for module in model.modules())
    assert bool(mixtures) == (model_type in MIXTURES)
    attention = ops.latent_attention if hasattr(model.config, "kv_lora_rank") else ops.paged_attention
    assert [(count(one, attention), count(one, ops.moe)) for one in compiled] == [(2, mixtures)] * 2


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_variant(model_type, changes):
    model = small_model(model_type, **changes)
    with start(model, **CHUNKED) as llm:
        assert_follows(model, llm, lengths=(3, 40))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")
def test_triton_kernels():
    """Without a GPU, they run under Triton's interpreter."""
    model = small_model("gemma2")
    with start(model, attn_backend="triton", max_num_tokens=16, max_batch_size=2, cuda_graph_config={}) as llm:
        assert_follows(model, llm, lengths=(3, 19), new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_neox", "gemma2", "deepseek_v3"])
def test_torch_compile_compiles_once_for_all_sizes(model_type):
    model, counters = small_model(model_type), torch._dynamo.utils.counters
    torch._dynamo.reset()
    counters.clear()
    with start(model, compile_backend="torch-compile", max_num_tokens=32) as llm:
        at_start = counters["stats"]["unique_graphs"]
        assert_follows(model, llm)
    assert 0 < at_start == counters["stats"]["unique_graphs"]
