"""Quantised weights shard, and stay packed."""

import numpy as np
import pytest

from autodeploy.errors import UnsupportedModelError
from support import quantisers as q
from support.engines import assert_follows, small_model, start
from support.ranks import scores

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("model_type", "writer", "layers", "meshes"),
    [
        ("llama", q.gptq(), q.LAYERS, [(2, 1)]),
        ("llama", q.gptq(sym=True, seed_of=q.by_input), q.LAYERS, [(3, 1)]),
        ("qwen3_moe", q.gptq(16, seed_of=q.by_input), q.LAYERS, [(4, 2)]),
        ("qwen2", q.awq(), r".*(q|o|up|down)_proj\.weight", [(4, 1)]),
        ("qwen3_moe", q.compressed_fp8(24, 32), q.LAYERS, [(2, 1), (3, 3)]),
        ("mixtral", q.compressed_int4(symmetric=False), q.LAYERS, [(4, 2)]),
        ("gpt_oss", q.mxfp4(), r".*experts\.(gate_up|down)_proj", [(4, 1), (2, 2)]),
    ],
    ids=["gptq", "act-order", "act-order experts", "awq in part", "fp8 experts", "int4 experts", "mxfp4"],
)
def test_a_checkpoint(model_type, writer, layers, meshes, tmp_path, workers, monkeypatch):
    """96 features in groups of 32 are cut inside a group by 2 and by 4 ranks."""
    model, compiled = small_model(model_type), q.watch_compiling(monkeypatch)
    model.save_pretrained(tmp_path)
    whole = q.count_values(tmp_path, layers)
    plain = q.save_quantised(model, tmp_path, writer, layers)
    for size, ep in meshes:
        with start(tmp_path, world_size=size, moe_expert_parallel_size=ep, **CPU) as llm:
            assert_follows(plain, llm, lengths=(3, 20), new_tokens=2)
        counts = list(map(q.packed_values, compiled[-1]))
        assert whole <= sum(counts) <= 1.15 * whole and max(counts) <= whole * (1 / size + 0.1)


def test_a_cut_that_cannot_be_made(tmp_path, workers):
    q.save_quantised(small_model("llama", head_dim=10), tmp_path, q.compressed_int4(16))
    with pytest.raises(UnsupportedModelError, match="would be cut at input 20, inside a group"):
        start(tmp_path, world_size=2, **CPU)


def test_a_loaded_model_is_quantised_by_each_rank(tmp_path, workers, monkeypatch):
    model, compiled = small_model("qwen3_moe"), q.watch_compiling(monkeypatch)
    model.save_pretrained(tmp_path)
    results = []
    for given in (tmp_path, model):
        with start(given, quantization="fp8", world_size=2, **CPU) as llm:
            results.append(scores(llm))
        assert sum(map(q.packed_values, compiled[-1])) == q.count_values(tmp_path)
    np.testing.assert_allclose(results[0][1], results[1][1], rtol=0, atol=1e-5)
