import hashlib

import pytest

from autodeploy.bench.limits import H100, limit_tok_s, model_sizes
from autodeploy.bench.model import open_model
from autodeploy.bench.reference import WORKLOADS, targets, workload


def lengths(requests):
    return [request.lengths for request in requests]


@pytest.mark.parametrize(("precision", "width"), [("bf16", 2), ("fp8", 1)])
def test_the_recorded_limits_follow_from_the_configs(precision, width):
    known = targets(precision)
    shapes = {name: lengths(workload(name)) for name in {name for _, name in known}}
    found = {key: limit_tok_s(model_sizes(open_model(key[0]).config), shapes[key[1]], H100, width) for key in known}
    assert found and found == pytest.approx({key: target.limit for key, target in known.items()}, rel=1e-3, abs=0.5)


def test_the_workloads_are_those_that_the_peers_were_measured_on():
    requests = [request[:2] for request in workload("mixed")]
    assert hashlib.sha256(repr(requests).encode()).hexdigest()[:12] == "cbd2f86fac8d"


def test_a_seed_or_a_small_vocabulary_changes_only_the_ids():
    first, second, small = workload("mixed", 1), workload("mixed", 2), workload("mixed", 1, vocab_size=500)
    assert lengths(first) == lengths(second) == lengths(small) and len(first) == WORKLOADS["mixed"].num_requests
    assert not {tuple(one.input_ids[:4]) for one in first} & {tuple(one.input_ids[:4]) for one in second}
    assert max(max(request.input_ids) for request in small) == 499


def test_a_window_raises_the_limit_only_for_longer_sequences():
    config = open_model("llama-3.2-1b").config
    full, windowed = model_sizes(config), model_sizes(config | {"sliding_window": 512})
    assert limit_tok_s(windowed, [(256, 256)], H100) == limit_tok_s(full, [(256, 256)], H100)
    assert limit_tok_s(windowed, [(30_000, 256)], H100) > 1.2 * limit_tok_s(full, [(30_000, 256)], H100)


@pytest.mark.parametrize(
    "change", [{"kv_lora_rank": 512}, {"layer_types": ["linear_attention"]}, {"hidden_act": "gelu"}]
)
def test_other_designs_have_no_limit(change):
    assert model_sizes(open_model("llama-3.2-1b").config | change) is None
