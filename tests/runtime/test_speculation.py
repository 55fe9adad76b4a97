"""Speculation in the real runtime, around a model whose logits are a hash of all that it reads from the pages."""

import random

import numpy as np
import pytest
import torch

from autodeploy import EngineError, SamplingParams
from autodeploy.runtime.graphs import batch_sizes
from autodeploy.runtime.speculation.draft_model import DraftModel
from autodeploy.runtime.speculation.drafter import Drafter
from autodeploy.runtime.speculation.ngram import NGram, find_match
from autodeploy.runtime.speculation.policy import Costs, StepCost, worthwhile_counts
from autodeploy.runtime.speculation.speculator import Speculator
from support.engines import HASH_VOCAB, PATIENCE_S, HashEngine, exactly, token_ids
from support.marks import THOROUGH
from support.workloads import run_random_workload

FREE = Costs(StepCost(1.0, 0.0))
DEAR = Costs(StepCost(1.0, 0.1), verifying_s=0.2, draft=StepCost(0.1, 0.0))
PROMPT = [3, 4, 5, 6, 7]


class NoisyModel(HashEngine):
    """It is wrong for one hash in `period`."""

    period = 0

    def _head(self, hashes):
        return super()._head(hashes + (hashes % self.period == 0) if self.period else hashes)


class Scripted(Drafter):
    """Drafts `tokens`, but for those at positions that are `wrong`."""

    priors = DraftModel.priors

    def __init__(self, scheduler, tokens, wrong=()):
        self._known, self._tokens, self._wrong, self.tried = scheduler.known, tokens, wrong, []

    def offer(self, rows, depth):
        return np.full(len(rows), depth), np.zeros((len(rows), depth), int)

    def draft(self, rows, counts):
        places = self._known[rows, None] + np.arange(counts.max())
        self.tried += self._known[rows].tolist()
        return counts, (np.take(self._tokens, places, mode="clip") + np.isin(places, self._wrong)) % HASH_VOCAB


def with_draft_model(depth=3, batch=4, period=0, costs=FREE, **own):
    """Options for a `HashEngine` whose draft model is a copy of itself."""

    def speculate(rig):
        limits = {"max_batch_size": batch, "page_size": rig.limits.page_size, "num_pages": 400} | own
        with NoisyModel(rig.windows, **limits) as draft:
            draft.period, rig.draft, runner = period, draft, draft.engine._runner
        drafter = DraftModel(runner, draft.tables, draft.limits, HASH_VOCAB, rig.scheduler, costs)
        return Speculator(drafter, rig.scheduler, rig.limits, costs)

    return {"speculate": speculate, "max_draft_len": depth, "max_drafting_batch_size": batch}


def with_drafter(make, depth=3, batch=4, costs=FREE):
    def speculate(rig):
        return Speculator(make(rig.scheduler), rig.scheduler, rig.limits, costs)

    return {"speculate": speculate, "max_draft_len": depth, "max_drafting_batch_size": batch}


def plain_output(params, prompt=PROMPT, **limits):
    with HashEngine(**limits) as rig:
        return rig.generate([prompt], params)[0].outputs[0]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 120), marks=THOROUGH)], ids=str)
def test_random_workloads(seeds, monkeypatch):
    totals = np.zeros(5, int)
    for seed in seeds:
        print("seed", seed)
        monkeypatch.setattr("autodeploy.runtime.scheduler._RESERVED_GROWTH", [0, 0, 4, 128][seed % 4])
        chance = random.Random(-seed)
        sizes = {"depth": chance.choice([1, 3, 9]), "batch": chance.choice([2, 8, 8])}
        own = {"max_num_tokens": chance.choice([2, 5, 32]), "num_pages": chance.choice([30, 400])}
        own |= {"period": chance.choice([0, 2, 5]), "padded_sizes": chance.choice([(), batch_sizes(2)])}
        stats = run_random_workload(
            seed, **with_draft_model(**sizes, **own) if seed % 5 else with_drafter(NGram, **sizes)
        )
        rejected = stats.drafted_tokens - stats.accepted_tokens
        totals += stats.preemptions, stats.prefix_hit_tokens, stats.drafts, stats.accepted_tokens, rejected
    assert totals.all()


@pytest.mark.parametrize("windows", [(None,), (3, None)])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_draft_model_equal_to_the_target_is_never_rejected(windows, overlap):
    """So its own cache is right: after chunks, windows, shared pages, and steps without it. Its context is shorter."""
    prompts = [[*PROMPT * 4, index] for index in range(6)]
    sampling = {"temperature": 1.0, "top_k": 9, "seed": 1, "logit_bias": {4: 1.0}}
    params = [exactly(5 + 20 * index, **sampling if index % 2 else {}) for index in range(6)]
    options = with_draft_model(max_num_tokens=7, max_seq_len=100) | {"max_batch_size": 6, "overlap": overlap}
    with HashEngine(windows, 400, max_seq_len=128, **options) as rig:
        for handle in [rig.submit(*request) for request in zip(prompts, params, strict=True)]:
            handle.result(PATIENCE_S)
        stats = rig.engine.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 40 and stats.acceptance_length > 3


def test_a_draft_model_reads_a_shared_prefix_once():
    with HashEngine(**with_draft_model(max_num_tokens=64)) as rig:
        rig.generate([PROMPT * 8], exactly(4))
        sizes, rig.draft.on_step = [], lambda step: sizes.append(len(step.rows))
        rig.generate([[*PROMPT * 8, 9]], exactly(4))
    assert sizes[0] == 1


@pytest.mark.parametrize("length", range(2, 8))
@pytest.mark.parametrize("logprobs", [None, 0])
def test_an_output_ends_at_any_place_in_an_accepted_run(length, logprobs):
    shared = {"temperature": 9.0, "seed": 0, "logprobs": logprobs}
    tokens = plain_output(exactly(8, **shared)).token_ids
    assert len(set(tokens)) == 8
    ends = {
        "length": exactly(length, **shared),
        "stop": exactly(20, stop_token_ids=[tokens[length - 1]], **shared),
        "eos": SamplingParams(end_id=tokens[length - 1], **shared),
    }
    with HashEngine(**with_draft_model(depth=4)) as rig:
        for params in ends.values():
            assert rig.generate([PROMPT], params)[0].outputs[0] == plain_output(params)
        stats = rig.engine.stats()
    assert stats.generated_tokens == 3 * length == stats.steps + stats.accepted_tokens
    assert stats.steps <= 9


def test_min_tokens_holds_a_stop_back_within_a_run():
    params = exactly(20, min_tokens=4, stop_token_ids=[9], logit_bias={9: 100.0})
    expected = PROMPT + plain_output(params).token_ids
    with HashEngine(**with_drafter(lambda scheduler: Scripted(scheduler, expected), depth=8)) as rig:
        output = rig.generate([PROMPT], params)[0].outputs[0]
        assert rig.engine.stats().steps == 2
    assert output == plain_output(params) and output.token_ids.index(9) == 4


@pytest.mark.parametrize("overlap", [False, True])
def test_it_backs_off_while_drafts_fail_and_returns_once_they_succeed(overlap):
    limits, drafters = {"windows": (2,), "max_seq_len": 900, "num_pages": 300, "overlap": overlap}, []
    tokens = PROMPT + plain_output(exactly(800), **limits).token_ids

    def make(scheduler):
        drafters.append(Scripted(scheduler, tokens, wrong=range(500)))
        return drafters[0]

    with HashEngine(**limits, **with_drafter(make, costs=DEAR)) as rig:
        assert token_ids(rig.generate([PROMPT], exactly(800))) == [tokens[len(PROMPT) :]]
        tried = np.array(drafters[0].tried)
        assert 0 < np.count_nonzero((tried > 100) & (tried < 500)) <= 12
        assert set(np.diff(tried[tried > 650])) == {4}


def test_a_large_batch_is_not_drafted_for_until_it_has_shrunk():
    with HashEngine(num_pages=200, max_batch_size=8, max_num_tokens=64, **with_draft_model(batch=2)) as rig:
        gate, batches = rig.gate(), []
        rig.draft.on_step = lambda step: batches.append(len(rig.scheduler.sequences))
        handles = [rig.submit(PROMPT, exactly(count)) for count in (9, 9, 9, 30, 30)]
        gate.open()
        for handle in handles:
            rig.assert_greedy(handle.result(PATIENCE_S))
    assert max(batches) == 2


def test_only_requests_whose_logits_follow_their_tokens_go_without_drafts():
    others = [exactly(12, repetition_penalty=2.0), exactly(12, logits_processor=lambda *_: None)]
    with HashEngine(**with_draft_model()) as rig:
        for params in others:
            rig.generate([PROMPT], params)
        assert rig.engine.stats().drafts == 0 and rig.engine.stats().acceptance_length is None
        gate = rig.gate()
        handles = [rig.submit(PROMPT, params) for params in (*others, exactly(12))]
        gate.open()
        outputs = [handle.result(PATIENCE_S).outputs[0] for handle in handles]
        assert rig.engine.stats().accepted_tokens > 0
    assert outputs == [plain_output(params) for params in (*others, exactly(12))]


def test_a_page_that_held_a_rejected_token_is_not_found_again():
    tokens = PROMPT + plain_output(exactly(3)).token_ids
    wrong = [*tokens[:6], *((token + 1) % HASH_VOCAB for token in tokens[6:])]
    with HashEngine(**with_drafter(lambda scheduler: Scripted(scheduler, wrong))) as rig:
        rig.generate([PROMPT], exactly(9, stop_token_ids=[tokens[6]]))
        assert rig.engine.stats().drafted_tokens == 3
        for result in rig.generate([[*wrong, 3]], exactly(2)) + rig.generate([[*tokens[:7], wrong[7], 3]], exactly(2)):
            assert result.cached_tokens == 4
            rig.assert_greedy(result)


def test_logits_that_are_not_finite_matter_only_where_they_would_without_drafts():
    tokens = PROMPT + plain_output(exactly(8)).token_ids

    class Broken(HashEngine):
        def _head(self, hashes):
            return super()._head(hashes).index_fill(1, torch.arange(hashes.shape[1])[1:], torch.nan)

    with Broken(**with_drafter(lambda scheduler: Scripted(scheduler, tokens, wrong=range(99)))) as rig:
        rig.assert_greedy(rig.generate([PROMPT], exactly(8))[0])
    with Broken(**with_drafter(lambda scheduler: Scripted(scheduler, tokens))) as rig:
        with pytest.raises(EngineError, match="NaN"):
            rig.generate([PROMPT], exactly(8))
        assert rig.engine.stats().pages_in_use == 0


def test_a_draft_model_that_raises_fails_the_engine():
    with HashEngine(**with_draft_model()) as rig:
        rig.draft.on_step = lambda step: 1 / 0
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            rig.generate([PROMPT], exactly(8))


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        ([7], (0, 0)),
        ([7, 7], (0, 0)),
        ([1, 2, 3, 2], (0, 0)),
        ([7, 7, 7], (2, 2)),
        ([1, 2, 8, 1, 2, 9, 1, 2], (5, 2)),
        ([0, 1, 2, 8, 1, 2, 9, 0, 1, 2], (3, 3)),
        ([0xD800, 256_000, 5, 0xD800, 256_000], (2, 2)),
        ([*range(20), 99, *range(20)], (20, 16)),
    ],
)
def test_the_longest_match_wins_and_then_the_latest(tokens, found):
    assert find_match(np.array(tokens, np.int32)) == found


def test_lookup_continues_a_loop_past_the_end_of_the_sequence():
    with HashEngine(**with_drafter(NGram, depth=7)) as rig:
        rig.generate([[5] * 20], exactly(17, logit_bias={5: 100.0}))
        assert rig.engine.stats().steps == 4 and rig.engine.stats().acceptance_length == 8


def test_drafts_go_to_the_likeliest_and_shorten_as_they_cost_more():
    chances = np.array([[0.9] * 6, [0.1] * 6, [0.0] * 6])
    assert worthwhile_counts(chances, 99, FREE).tolist() == [6, 6, 0]
    assert worthwhile_counts(chances, 4, FREE).tolist() == [4, 0, 0]
    assert worthwhile_counts(chances, 99, Costs(StepCost(1.0, 0.05))).tolist() == [6, 0, 0]
    assert worthwhile_counts(chances, 99, Costs(StepCost(1.0, 0.5))).tolist() == [3, 0, 0]
    assert worthwhile_counts(chances, 99, Costs(StepCost(0.0, 1.0))) is None
    assert worthwhile_counts(chances, 0, FREE) is None
