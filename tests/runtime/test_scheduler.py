import gc
import random
import sys

import numpy as np
import pytest
import torch

from autodeploy import SamplingParams
from support.engines import HASH_VOCAB, PATIENCE_S, HashEngine, exactly, token_ids
from support.marks import THOROUGH
from support.workloads import assert_pages_conserved, random_request, run_random_workload


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(n, marks=THOROUGH) for n in range(24, 792, 24))])
def test_random_workloads(first_seed, monkeypatch):
    totals = np.zeros(2, int)
    for seed in range(first_seed, first_seed + 24):
        print("seed", seed)
        # Short sequences are preempted only if admission leaves them little room to grow.
        monkeypatch.setattr("autodeploy.runtime.scheduler._RESERVED_GROWTH", [0, 0, 4, 128][seed % 4])
        monkeypatch.setattr("autodeploy.runtime.scheduler._WORTH_WAITING", [1, 4, 64][seed % 3])
        stats = run_random_workload(seed)
        totals += stats.preemptions, stats.prefix_hit_tokens
    assert totals.all()


@pytest.mark.parametrize(
    ("windows", "overlap", "params"),
    [
        ((None,), False, exactly(200)),
        ((6, None), True, exactly(200, temperature=1, seed=5)),
        ((None,), True, SamplingParams(max_tokens=200, min_tokens=190, frequency_penalty=0.1, repetition_penalty=1.2)),
    ],
)
def test_a_preempted_request_resumes_with_the_same_tokens(windows, overlap, params):
    prompts = [[3, 4, 5], [6, 7], [8]]
    with HashEngine(windows, num_pages=72 + 14 * (len(windows) - 1), max_seq_len=256, overlap=overlap) as rig:
        alone = [token_ids(rig.generate([prompt], params))[0] for prompt in prompts]
        assert rig.engine.stats().preemptions == 0
        assert token_ids(rig.generate(prompts, params)) == alone
        assert rig.engine.stats().preemptions > 0


def test_only_a_shared_start_is_reused():
    first, second, other = [3, 4, 5, 6], [7, 8, 9, 10], [11, 12, 13, 14]
    with HashEngine() as rig:
        prompts = [first + second + [1], other + second + [1], first + other + [1], first + second, [*second, 1]]
        results = [rig.generate([prompt], exactly(3))[0] for prompt in prompts]
        assert [result.cached_tokens for result in results] == [0, 0, 4, 4, 0]
        for result in results:
            rig.assert_greedy(result)
        stats = rig.engine.stats()
        assert (stats.prompt_tokens, stats.prefix_hit_tokens) == (sum(map(len, prompts)), 8)


@pytest.mark.parametrize(("reuse", "cached"), [(True, 12), (False, 0)])
def test_a_next_turn_reuses_the_previous_output(reuse, cached):
    with HashEngine(reuse_prefixes=reuse) as rig:
        (first,) = rig.generate([[3, 4, 5]], exactly(10))
        (second,) = rig.generate([[3, 4, 5, *first.outputs[0].token_ids, 6]], exactly(4))
        assert second.cached_tokens == cached
        rig.assert_greedy(second)


@pytest.mark.parametrize(("reuse", "computed", "steps"), [(True, 2 * 81 + 4, 2), (False, 6 * 81, 1)])
def test_equal_prompts_that_arrive_together_are_read_once(reuse, computed, steps):
    limits = {"max_batch_size": 6, "max_num_tokens": 512, "max_seq_len": 128, "reuse_prefixes": reuse}
    with HashEngine(num_pages=256, **limits) as rig:
        counts = []
        rig.on_step = lambda step: counts.append(len(step.rows))
        results = rig.generate([[3] * 81, [4] * 81], exactly(1, n=3))
        assert (sum(counts), len(counts)) == (computed, steps)
        for result in results:
            assert len({tuple(output.token_ids) for output in result.outputs}) == 1
            rig.assert_greedy(result)


def test_the_least_recently_used_pages_are_evicted_first():
    old, recent, new = ([token] * 9 for token in (3, 4, 5))
    with HashEngine(num_pages=5) as rig:
        hits = [rig.generate([prompt], exactly(1))[0].cached_tokens for prompt in (old, recent, new, recent, old)]
        assert hits == [0, 0, 0, 8, 0]


def test_a_windowed_layer_gives_back_the_pages_that_leave_its_window():
    with HashEngine((8,), num_pages=7, max_seq_len=300, max_num_tokens=8) as rig:
        in_use = []
        rig.on_step = lambda step: in_use.append(rig.engine.stats().pages_in_use)
        (result,) = rig.generate([list(range(20)) * 5], exactly(200))
        assert len(result.outputs[0].token_ids) == 200 and max(in_use[-150:]) == 3
        rig.assert_greedy(result)


def test_running_requests_keep_decoding_while_a_long_prompt_is_read_in_chunks():
    with HashEngine(max_num_tokens=8) as rig:
        steps = []
        rig.on_step = lambda step: steps.append(torch.bincount(step.rows, minlength=3)[1:].tolist())
        rig.generate([[3], [4] * 30], exactly(6))
        assert steps[:6] == [[1, 7]] * 4 + [[1, 2], [1, 1]]


def test_requests_start_in_order_of_arrival_even_if_a_later_one_would_fit():
    with HashEngine(num_pages=12, max_seq_len=48) as rig:
        gate = rig.gate()
        handles = [rig.submit([3] * 10, exactly(10))]
        gate.wait()
        handles += [rig.submit([4] * 40, exactly(4)), rig.submit([5], exactly(1))]
        gate.step(5)
        assert (rig.engine.stats().running, rig.engine.stats().waiting) == (1, 2)
        gate.open()
        for handle in handles:
            rig.assert_greedy(handle.result(PATIENCE_S))


def test_prompt_logprobs_are_computed_a_slice_at_a_time():
    lines, prompts = [], np.random.default_rng(0).integers(HASH_VOCAB, size=(8, 1000)).tolist()
    with HashEngine((4,), 4096, max_seq_len=1024, max_batch_size=8, max_num_tokens=4096, overlap=True) as rig:
        rig.on_head = lines.append
        results = rig.generate(prompts, exactly(1, prompt_logprobs=0))
    assert max(lines) <= rig.limits.max_logit_rows < 1000
    for prompt, result in zip(prompts, results, strict=True):
        expected = rig.logits(prompt).log_softmax(-1)[range(999), prompt[1:]].tolist()
        entries = result.outputs[0].prompt_logprobs[1:]
        assert [entry[token].logprob for entry, token in zip(entries, prompt[1:], strict=True)] == pytest.approx(
            expected, abs=1e-5
        )


def test_sequences_can_give_back_a_shared_page_in_the_same_step():
    prompt = list(range(3, 12))
    with HashEngine((6,), num_pages=40) as rig:
        rig.generate([prompt], exactly(1))
        rig.on_step = lambda step: assert_pages_conserved(rig)
        for result in rig.generate([prompt] * 3, exactly(12)):
            assert result.cached_tokens == 8
            rig.assert_greedy(result)
        assert rig.engine.stats().pages_in_use == 0


def lines_run_in_a_decode_step(running, waiting):
    """Lines of the runtime's Python. With pages of one token, each step takes and gives back pages for every row."""
    counts = []

    def trace(frame, event, argument):
        counts[-1] += 1
        return trace if frame.f_globals["__name__"].startswith("autodeploy.runtime") else None

    limits = {"max_batch_size": running, "max_num_tokens": 512, "page_size": 1, "overlap": True}
    with HashEngine((2, None), num_pages=8192, padded_sizes=[running], **limits) as rig:
        rig.on_step = lambda step: sys.settrace(None)
        rig.on_head = lambda lines: (counts.append(0), sys.settrace(trace))
        handles = rig.submit_all([[3]] * (running + waiting), exactly(12))
        handles[0].result(PATIENCE_S)
    return counts[8]


def test_a_decode_step_runs_no_python_for_each_running_or_waiting_sequence():
    assert 0 < lines_run_in_a_decode_step(2, 1) == lines_run_in_a_decode_step(64, 500)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_soak_loses_no_request_and_keeps_no_object():
    chance, objects = random.Random(0), []
    with HashEngine((7, None), 400, max_batch_size=32, max_num_tokens=64, overlap=True) as rig:
        stems = [chance.choices(range(HASH_VOCAB), k=length) for length in (8, 16, 30)]
        for _ in range(8):
            handles = [rig.submit(*random_request(chance, stems, 64), chance.random() < 0.3) for _ in range(1000)]
            for handle in handles:
                if chance.random() < 0.2:
                    chance.choice(handles).abort()
                assert handle.result(PATIENCE_S).finished
            del handles
            gc.collect()
            objects.append(len(gc.get_objects()))
        assert rig.engine.stats().pages_in_use == 0
        assert_pages_conserved(rig)
    assert objects[-1] - objects[1] < 100
