"""Real processes over gloo give what one process does."""

import pytest
import torch

from autodeploy import SamplingParams
from autodeploy import custom_ops as ops
from autodeploy import llm as llm_module
from autodeploy.transforms import arguments, op, rewrite
from autodeploy.weights.recipes import Derived, Stored
from support.engines import assert_follows, exactly, saying, small_model, start, token_ids
from support.marks import THOROUGH
from support.ranks import assert_same_scores, scores

pytestmark = pytest.mark.oldest

# Ranks in all, and ranks of experts. Three divide nothing evenly, and four are more than the KV heads.
DENSE = {
    "llama": [(2, 1), (4, 1)],
    "qwen3": [(3, 1)],
    "olmo2": [(3, 1)],
    "phi3": [(4, 1)],
    "gpt2": [(2, 1)],
    "gemma2": [(2, 1)],
}
MIXTURES = {
    "mixtral": [(2, 1), (4, 4)],
    "qwen3_moe": [(3, 3)],
    "gpt_oss": [(3, 1), (4, 2)],
    "deepseek_v3": [(2, 2), (3, 1)],
}
ALWAYS = ("llama", "olmo2", "gpt_oss")
PADDED = {"max_num_tokens": 16, "max_batch_size": 4, "cuda_graph_config": {}}
CPU = {"device": "cpu"}


@pytest.fixture
def compiled(monkeypatch):
    """The ranks' models of each engine that has started."""
    found, original = [], llm_module.compile_models
    monkeypatch.setattr(llm_module, "compile_models", lambda *given: found.append(original(*given)) or found[-1])
    return found


def is_learned(value):
    """As against a position table, which is a large part of only a tiny model."""
    inner = value.args if isinstance(value, Derived) else value if isinstance(value, tuple) else ()
    return isinstance(value, Stored) or any(map(is_learned, inner))


def learned_bytes(model):
    return sum(recipe.nbytes for recipe in set(model.recipes.values()) if is_learned(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [pytest.param(x, marks=THOROUGH * (x not in ALWAYS)) for x in DENSE | MIXTURES])
def test_family(model_type, tmp_path, workers, compiled):
    changes = {"vocab_size": 257, "n_positions": 64} if model_type == "gpt2" else {}
    small_model(model_type, **changes).save_pretrained(tmp_path)
    with start(tmp_path, **CPU) as llm:
        expected = scores(llm)
    whole, kv_heads = learned_bytes(compiled[0][0]), 4 if model_type in ("gpt2", "deepseek_v3") else 2
    meshes = (DENSE | MIXTURES)[model_type]
    for size, ep in meshes:
        with start(tmp_path, world_size=size, moe_expert_parallel_size=ep, **CPU, **PADDED if size == 3 else {}) as llm:
            assert_same_scores(scores(llm), expected)
        for model in compiled[-1]:
            calls = [name for part in model.collectives for name in part]
            # The embedding, then attention and the MLP in each of two layers, and olmo2's norms in each.
            assert len(calls) - calls.count("all_gather") == 1 + 2 * (3 if model_type == "olmo2" else 2)
            assert calls.count("all_gather") == 1
            if size != 3 and (kv_heads % size == 0 or model_type in MIXTURES):
                assert learned_bytes(model) <= (1 / size + 0.1) * whole
    assert len(workers) == sum(size - 1 for size, _ in meshes)


def test_a_loaded_model_with_one_kv_head_and_a_pass_of_ones_own(workers):
    """Neither the weights nor the pass are in any file that a worker could read."""
    model, sharper = (small_model("llama", num_key_value_heads=1) for _ in range(2))
    for layer in sharper.model.layers:
        layer.self_attn.scaling *= 3

    def sharpen(gm):
        def replace(match):
            return match.emit.amend(match.root, scale=3 * arguments(match.root)["scale"])

        return rewrite(gm, op(ops.attention, ...), replace)

    with start(model, world_size=2, transforms=[sharpen], **CPU, **PADDED) as llm:
        assert_follows(sharper, llm, lengths=(3, 21), new_tokens=3)
        assert token_ids([llm.generate([5], exactly(3, logits_processor=saying([9, 8, 7])))]) == [[9, 8, 7]]
        assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_a_warm_start_two_engines_at_once_and_random_weights(llama_folder, workers):
    options = {"skip_loading_weights": True, "skip_tokenizer_init": True, **CPU}
    with start(llama_folder, **options) as llm:
        expected = scores(llm)
    with start(llama_folder, world_size=2, **options) as cold, start(llama_folder, world_size=2, **options) as warm:
        assert "Export the graph" in cold.startup_seconds.keys() - warm.startup_seconds.keys()
        assert_same_scores(scores(cold), expected)
        cold.shutdown()
        assert_same_scores(scores(warm), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mamba", {"world_size": 3}),
        ("qwen2_moe", {"tensor_parallel_size": 1, "moe_expert_parallel_size": 2, "verify_passes": True}),
    ],
)
def test_a_recurrence_by_channels_and_experts_alone(model_type, options, workers):
    model = small_model(model_type)
    with start(model, **CPU, **PADDED, **options) as llm:
        assert_follows(model, llm, lengths=(3, 21), new_tokens=3)


@pytest.mark.slow
def test_ranks_whose_pages_differ_in_size_agree_on_the_pool(workers, monkeypatch):
    """Of three KV heads, rank 0 has two. Each holds half of the recurrent state, in pages of its own size."""
    model = small_model("qwen3_next", num_attention_heads=6, num_key_value_heads=3)
    monkeypatch.setattr("autodeploy.startup.pool_capacity", lambda *given: 10**9)  # only on rank 0
    cache = {"max_tokens": 96, "tokens_per_block": 4}
    with start(model, world_size=2, max_batch_size=3, kv_cache_config=cache, **CPU) as llm:
        assert llm.stats().num_pages < 1000
        assert_follows(model, llm, lengths=(3, 21, 30), new_tokens=3)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.hub
def test_smollm2(workers):
    """Two ranks share its 9 heads and 3 KV heads unevenly."""
    results = []
    for size in (1, 2):
        with start("HuggingFaceTB/SmolLM2-135M-Instruct", world_size=size, max_seq_len=64, **CPU) as llm:
            text = llm.generate("The capital of France is", SamplingParams(max_tokens=2)).outputs[0].text
            assert text.startswith(" Paris")
            results.append(scores(llm, lengths=(5, 23)))
    assert_same_scores(*results)
