"""Each sampling parameter, through `LLM`, against transformers' own logits processors."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from autodeploy import EngineError, SamplingParams
from support.engines import PATIENCE_S, exactly, logits_of, random_prompts, saying, small_model, start, token_ids
from support.tiny_models import VOCAB

EOS_IDS = [2, 9]
(PROMPT,) = random_prompts(12)


@pytest.fixture(scope="module")
def model():
    model = small_model("llama")
    model.generation_config.eos_token_id = EOS_IDS
    return model


@pytest.fixture(scope="module")
def llm(model):
    with start(model, cuda_graph_config={}, max_batch_size=160, max_num_tokens=256) as llm:
        yield llm


def adjusted(params, prompt, output, logits):
    """The logits that a token is drawn from. transformers has no presence or frequency penalty: those are OpenAI's."""
    ids, processors = torch.tensor([prompt + output]), transformers.LogitsProcessorList()
    counts = torch.bincount(torch.tensor(output, dtype=torch.int64), minlength=VOCAB)
    if params.repetition_penalty:
        logits = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, logits[None])[0]
    logits = logits - (params.presence_penalty or 0) * (counts > 0) - (params.frequency_penalty or 0) * counts
    if params.logit_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in params.logit_bias.items()}))
    if params.min_tokens:
        stops = [*EOS_IDS, *(params.stop_token_ids or ())]
        processors.append(transformers.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, stops))
    for value, warper in (
        (params.temperature, transformers.TemperatureLogitsWarper),
        (params.top_k, transformers.TopKLogitsWarper),
        (params.top_p, transformers.TopPLogitsWarper),
        (params.min_p, transformers.MinPLogitsWarper),
    ):
        processors += [warper(value)] if value else []
    return processors(ids, logits[None])[0]


def each_steps_logits(model, params, result):
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    logits = logits_of(model, prompt + output)[len(prompt) - 1 :]
    return torch.stack([adjusted(params, prompt, output[:n], logits[n]) for n in range(len(output))])


GREEDY = [
    exactly(40),
    exactly(40, temperature=0.0, top_p=0.9),
    exactly(40, temperature=2.0, top_k=1),
    exactly(40, repetition_penalty=1.5),
    exactly(40, repetition_penalty=0.6),
    exactly(40, presence_penalty=1.0),
    exactly(40, frequency_penalty=0.4, logit_bias={7: 5.0}),
    exactly(40, frequency_penalty=-0.2, presence_penalty=0.7, repetition_penalty=1.1),
    exactly(40, logit_bias={5: 2.5, 200: 2.0, 17: -100.0}),
    SamplingParams(min_tokens=7, logit_bias={9: 100.0}),
    SamplingParams(min_tokens=1, logit_bias={33: 100.0}, stop_token_ids=[33]),
]
RANDOM = [
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.3},
    {"min_p": 0.3},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2.0, "logit_bias": {5: 2.0}},
]


def test_adjustments_mixed_in_one_batch_equal_transformers(model, llm):
    prompts = random_prompts(*range(30, 30 + len(GREEDY)))
    for _ in range(2):  # the second time, each row has had another owner
        results = llm.generate(prompts, GREEDY)
        for params, result in zip(GREEDY, results, strict=True):
            assert result.outputs[0].token_ids == each_steps_logits(model, params, result).argmax(-1).tolist(), params
        prompts.reverse()
    assert [len(tokens) for tokens in token_ids(results[-2:])] == [8, 2]


def test_random_requests_mixed_in_one_batch_keep_to_their_own_candidates(model, llm):
    params = [exactly(30, seed=0, **settings) for settings in RANDOM]
    for own, result in zip(params, llm.generate([PROMPT] * len(params), params), strict=True):
        logits, tokens = each_steps_logits(model, own, result), result.outputs[0].token_ids
        assert logits[range(30), tokens].isfinite().all() and tokens != logits.argmax(-1).tolist()


@pytest.mark.parametrize("settings", RANDOM, ids=str)
def test_tokens_are_drawn_from_transformers_distribution(model, llm, settings):
    params = exactly(1, n=1000, seed=1, **settings)
    counts = np.bincount([out.token_ids[0] for out in llm.generate(PROMPT[:3], params).outputs], minlength=VOCAB)
    expected = 1000 * adjusted(params, PROMPT[:3], [], logits_of(model, PROMPT[:3])[-1]).double().softmax(-1).numpy()
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 8, np.arange(VOCAB), -1)[expected > 0]
    observed, expected = ([x[expected > 0][bins == b].sum() for b in set(bins)] for x in (counts, expected))
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-4


def test_a_seed_gives_the_same_output_alone_and_beside_others(llm):
    seeded = exactly(24, temperature=1.0, seed=7, n=3)
    alone = llm.generate(PROMPT, seeded).outputs
    others = [exactly(30, temperature=1.0), exactly(30, temperature=1.0), exactly(24, temperature=1.0, seed=8)]
    *beside, again = llm.generate([PROMPT] * 4, [*others, seeded])
    assert again.outputs == alone and [output.index for output in alone] == [0, 1, 2]
    assert len({tuple(tokens[:24]) for tokens in [*token_ids(beside), *(out.token_ids for out in alone)]}) == 6


@pytest.mark.parametrize("count", [0, 1, 9, 128])
def test_logprobs_are_the_models_own_with_their_ranks(model, llm, count):
    params = exactly(6, temperature=3.0, seed=0, frequency_penalty=1.0, logprobs=count, prompt_logprobs=count)
    result, plain = llm.generate([PROMPT, PROMPT], [params, exactly(6)])
    output = result.outputs[0]
    tokens = PROMPT + output.token_ids
    reference = logits_of(model, tokens).log_softmax(-1)
    assert output.prompt_logprobs[0] is None
    for token, entry, line in zip(
        tokens[1:], output.prompt_logprobs[1:] + output.logprobs, reference[:-1], strict=True
    ):
        order = line.argsort(descending=True).tolist()
        assert list(entry) == list(dict.fromkeys([token, *order[:count]]))
        assert [value.rank for value in entry.values()] == [order.index(key) + 1 for key in entry]
        assert [value.logprob for value in entry.values()] == pytest.approx(line[list(entry)].tolist(), abs=1e-4)
    expected = reference[range(len(PROMPT) - 1, len(tokens) - 1), output.token_ids].sum()
    assert output.cumulative_logprob == pytest.approx(float(expected), abs=1e-4)
    assert plain.outputs[0].logprobs is plain.outputs[0].prompt_logprobs is plain.outputs[0].cumulative_logprob is None


@pytest.mark.parametrize(
    ("settings", "length", "reasons"),
    [
        ({}, 2, ("stop", None)),
        ({"end_id": 2}, 4, ("stop", None)),
        ({"end_id": -1}, 6, ("length", None)),
        ({"ignore_eos": True}, 6, ("length", None)),
        ({"ignore_eos": True, "stop_token_ids": [30]}, 3, ("stop", 30)),
        ({"ignore_eos": True, "stop_token_ids": [60]}, 6, ("stop", 60)),
    ],
)
def test_what_ends_a_sequence(llm, settings, length, reasons):
    script = [10, 9, 30, 2, 50, 60]
    output = llm.generate(PROMPT, SamplingParams(max_tokens=6, logits_processor=saying(script), **settings)).outputs[0]
    assert output.token_ids == script[:length] and (output.finish_reason, output.stop_reason) == reasons


def test_each_eos_id_stops(llm):
    results = llm.generate([PROMPT] * 2, [SamplingParams(logit_bias={token: 100}) for token in EOS_IDS])
    assert token_ids(results) == [[2], [9]]


def test_logits_processors_see_their_own_sequence_and_change_only_it(model, llm):
    calls = []

    def record(request_id, logits, ids, stream, client_id):
        calls.append((request_id, logits.cpu().clone(), ids))

    def negate(request_id, logits, ids, stream, client_id):
        return -logits

    plain = token_ids(llm.generate([PROMPT], exactly(5)))
    *others, result = llm.generate([PROMPT] * 141, [exactly(5)] * 140 + [exactly(5, logits_processor=[record, negate])])
    assert token_ids(others) == plain * 140
    tokens = PROMPT + result.outputs[0].token_ids
    reference = logits_of(model, tokens)[len(PROMPT) - 1 : -1]
    assert tokens[len(PROMPT) :] == reference.argmin(-1).tolist()
    assert [(call[0], call[2]) for call in calls] == [(result.request_id, [tokens[:n]]) for n in range(12, 17)]
    torch.testing.assert_close(torch.cat([call[1] for call in calls]), reference[:, None], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "processor", [lambda *_: 1 / 0, lambda *_: torch.zeros(3), lambda *_: torch.zeros(()), lambda: None]
)
def test_a_broken_logits_processor_fails_only_its_request(llm, processor):
    expected = llm.generate(PROMPT, exactly(8)).outputs
    good, bad = (llm.generate_async(PROMPT, exactly(8, logits_processor=one)) for one in (None, processor))
    with pytest.raises(EngineError, match="logits processor raised"):
        bad.result(PATIENCE_S)
    assert good.result(PATIENCE_S).outputs == expected
