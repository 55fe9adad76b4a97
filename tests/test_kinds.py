"""One model of each kind of computation beyond plain attention, against transformers, on the default device."""

import pytest

from autodeploy import custom_ops as ops
from autodeploy.check import check
from support.engines import assert_follows, exactly, random_prompts, small_model, start, token_ids
from support.kinds import CHUNKED, compiling, count
from support.marks import THOROUGH
from support.tiny_models import tiny_model

STATE = {ops.cached_conv: 1, ops.cached_recurrence: 1}
KINDS = {  # a model type, changes to its config (None: keep all layers), and the ops that it must compile to
    "gated delta rule": ("qwen3_5_text", {}, STATE | {ops.paged_attention: 1}),
    "Mamba 2 beside attention": ("granitemoehybrid", {}, STATE | {ops.paged_attention: 1}),
    "Mamba 1 alone": ("mamba", {}, {ops.cached_conv: 2, ops.cached_recurrence: 2, ops.paged_attention: 0}),
    "KDA and latents": ("kimi_linear", {}, STATE | {ops.latent_attention: 1}),
    "latents": ("deepseek_v2", {}, {ops.latent_attention: 2, ops.paged_attention: 0}),
    "chosen keys": ("deepseek_v32", {}, {ops.latent_attention: 2, ops.paged_select_keys: 2}),
    "keys that are broadcast": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        {ops.paged_attention: 2},
    ),
    "ALiBi": ("bloom", {"n_head": 8}, {ops.paged_attention: 2}),
    "ALiBi from a table": ("mpt", {}, {ops.paged_attention: 2}),
    "a bias by distance": ("inkling_text", {"log_scaling_n_floor": 4}, {ops.paged_attention: 2}),
    "chunks, and weighted inputs": ("llama4_text", {"floor_scale": 4}, {ops.paged_attention: 2, ops.moe: 2}),
    "positions from the length": ("bart", {}, {ops.cached_recurrence: 0}),
    "positions from a count": ("roberta", {"pad_token_id": 7}, {ops.cached_recurrence: 1}),
    "experts that are skipped": ("dbrx", None, {ops.moe: 4}),
    "experts on sorted rows": ("jetmoe", {}, {ops.moe: 2, ops.expert_linear: 4}),
}
EVERYDAY = ("KDA and latents", "ALiBi", "positions from a count")


def marks(kind):
    return THOROUGH * (kind not in EVERYDAY)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=marks(kind)) for kind in KINDS])
def test_kind(kind):
    model_type, changes, expected = KINDS[kind]
    model = (
        tiny_model(model_type, attn_implementation="eager") if changes is None else small_model(model_type, **changes)
    )
    with compiling() as compiled, start(model, **CHUNKED) as llm:
        assert_follows(model, llm, lengths=(1, 9, 23), new_tokens=3)
    assert {op: count(compiled[0], op) for op in expected} == expected


@pytest.mark.slow
def test_states_survive_preemption_and_a_warm_start(tmp_path):
    small_model("qwen3_5_text", max_position_embeddings=512).save_pretrained(tmp_path)
    prompts, params = random_prompts(5, 9) * 2, exactly(200)
    with start(tmp_path) as llm:
        expected = token_ids(llm.generate(prompts, params))
    with start(tmp_path, max_batch_size=4, kv_cache_config={"max_tokens": 600}) as llm:
        assert token_ids(llm.generate(prompts, params)) == expected
        stats = llm.stats()
    assert stats.preemptions > 0 and stats.prefix_hit_tokens == stats.pages_in_use == 0
    assert "Export the graph" not in llm.startup_seconds


@pytest.mark.slow
def test_the_cache_holds_latents_and_not_heads():
    with compiling() as compiled, start(small_model("minicpm3")):
        assert compiled[0].cache_layout.layers == (ops.LayerCache(1, 8, 32, None),) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2", "deepseek_v2"])
def test_check_passes_in_16_bits(model_type, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    assert check(tmp_path, dtype="bfloat16", verbose=False, max_batch_size=16, max_num_tokens=128).passed
