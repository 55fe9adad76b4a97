"""The rules of a transcript, against transformers' logits processors."""

import types

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from autodeploy import SamplingParams
from autodeploy.custom_ops import REFERENCES
from autodeploy.custom_ops.sampling import Draw
from autodeploy.runtime.request import Request
from autodeploy.runtime.sampler import Sampler, read_logprobs
from autodeploy.runtime.scheduler import Sequence
from autodeploy.runtime.scripts import Alphabet, Script, ScriptedParams

WIDTH, PROMPT = 400, [7, 8, 41]
ALPHABET = Alphabet(40, 50, 49, 48, suppressed=(1, 5, 41, 46, 47, 48), suppressed_first=(2, 40), latest_start=5)
OPENINGS = [(), (range(49, 50),), (range(42, 46), range(47, 48)), (range(43, 44), range(46, 47), range(49, 50))]


def allowed_by_transformers(script, tokens, logits):
    if len(tokens) < len(script.opening):
        ids = script.opening[len(tokens)]
        return logits.where(torch.isin(torch.arange(WIDTH), torch.tensor(ids)), -torch.inf)
    config = types.SimpleNamespace(no_timestamps_token_id=49, eos_token_id=40, max_initial_timestamp_index=5)
    processors = [
        logits_process.SuppressTokensAtBeginLogitsProcessor(ALPHABET.suppressed_first, 1),
        logits_process.SuppressTokensLogitsProcessor(ALPHABET.suppressed),
        *[logits_process.WhisperTimeStampLogitsProcessor(config, 1)] * script.timestamps,
    ]
    ids = torch.tensor([[0, *script.resumed, *tokens[len(script.opening) :]]])
    return logits_process.LogitsProcessorList(processors)(ids, logits[None])[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scripts_equal_transformers_beside_plain_rows_and_after_a_change_of_row(device):
    scripts = [Script(ALPHABET, timed, opening) for timed in (True, False) for opening in OPENINGS]
    scripts += [Script(ALPHABET, True, resumed=said) for said in ((51, 9), (51, 9, 60), (51, 9, 60, 60))]
    params = [*(ScriptedParams(script=script) for script in scripts), SamplingParams(logprobs=2), SamplingParams()]
    requests = [Request(0, np.array(PROMPT), one.checked(WIDTH), 99) for one in params]
    sequences = [Sequence(request, request.completions[0]) for request in requests]
    sampler = Sampler(REFERENCES.get, torch.zeros(len(params) + 1, dtype=torch.int64, device=device), WIDTH)
    random, rows, timestamps = torch.Generator().manual_seed(0), np.arange(len(params)) + 1, 0
    for step in range(40):
        if step % 7 in (0, 2):
            rows = np.roll(rows, 1)
            sampler.seat(list(zip(rows.tolist(), sequences, strict=True)))
        count = len(params) - 2 * (step % 2)  # every other step has only scripts
        positions = np.array([len(PROMPT) - 1 + len(one.completion.tokens) for one in sequences[:count]])
        batch = types.SimpleNamespace(
            num_sampled=count, picks=rows[:count], pick_rows=rows[:count], pick_positions=positions, targets=None
        )
        stages = sampler.describe(batch, draws := np.zeros((count + 2, len(Draw))))
        logits = 2 * torch.randn(count + 2, WIDTH, generator=random)
        logits[:, 50:] -= torch.linspace(0.5, 3, WIDTH - 50)
        tokens, scores = sampler(logits.to(device), torch.from_numpy(draws).to(device), stages)
        for line, (request, completion) in enumerate(sequences[:count]):
            script, token, raw = getattr(request.params, "script", None), int(tokens[line]), logits[line]
            expected = (allowed_by_transformers(script, completion.tokens, raw) if script else raw).log_softmax(-1)
            assert token == expected.argmax()
            is_scripted, own, no_speech = scores[line, -3:].tolist()
            assert bool(is_scripted) == bool(script)
            if script:
                assert own == pytest.approx(float(expected[token]), abs=1e-5)
                assert step or no_speech == pytest.approx(float(raw.log_softmax(-1)[48]), abs=1e-5)
            elif request.params.logprobs is not None:
                entry = read_logprobs(scores[line].tolist(), token, request.params.logprobs)
                assert entry[token].logprob == pytest.approx(float(expected[token]), abs=1e-5)
                assert list(entry) == raw.topk(2).indices.tolist()
            completion.tokens.append(token)
            timestamps += bool(script and script.timestamps and token >= 50)
    assert 50 < timestamps < 200
