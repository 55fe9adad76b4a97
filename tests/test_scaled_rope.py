"""RoPE whose angles follow the sequence's length."""

import copy

import numpy as np
import pytest
import torch

from autodeploy import custom_ops as ops
from support.engines import TOLERANCE, exactly, logits_of, random_prompts, small_model, start
from support.kinds import CHUNKED, DYNAMIC, SWITCH, compiling, count, long_model


def assert_generates(llm, reference):
    """Prompts that share a prefix, and end before, at and after the switch. Twice, for the cached pages."""
    (tokens,) = random_prompts(30)
    prompts = [tokens[:length] for length in (5, 12, SWITCH, SWITCH + 1, 30)]
    for result in (result for _ in range(2) for result in llm.generate(prompts, exactly(8, logprobs=0))):
        output = result.outputs[0]
        theirs = reference(result.prompt_token_ids, output.token_ids).log_softmax(-1)[range(8), output.token_ids]
        ours = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)
    assert llm.stats().prefix_hit_tokens > 0


@pytest.mark.parametrize(
    ("model_type", "rope", "options"),
    [
        ("phi3", {}, CHUNKED),
        pytest.param("phimoe", {"short_mscale": 1.1, "long_mscale": 1.4}, {}, marks=pytest.mark.slow),
    ],
)
def test_longrope_equals_a_new_pass_for_each_token(model_type, rope, options):
    model = long_model(model_type, **rope)
    with start(model, **options) as llm:
        assert_generates(
            llm, lambda prompt, new: torch.stack([logits_of(model, prompt + new[:n])[-1] for n in range(8)])
        )


@pytest.mark.slow
def test_dynamic_scaling_equals_cached_generation():
    model = small_model("llama", rope_parameters=DYNAMIC, max_position_embeddings=SWITCH)

    @torch.no_grad()
    def cached(prompt, new):
        fresh, cache, logits = copy.deepcopy(model), None, []
        for ids in (prompt, *([token] for token in new[:-1])):
            result = fresh(torch.tensor([ids]), past_key_values=cache, use_cache=True)
            cache, logits = result.past_key_values, [*logits, result.logits[0, -1]]
        return torch.stack(logits)

    used = copy.deepcopy(model)
    logits_of(used, random_prompts(50)[0])  # which leaves it with the frequencies of that length
    with compiling() as compiled, start(used, **CHUNKED) as llm:
        assert_generates(llm, cached)
    assert compiled[0].max_seq_len == 4 * SWITCH


@pytest.mark.slow
def test_a_context_below_the_switch_needs_no_lengths():
    model = long_model()
    with compiling() as compiled, start(model, max_seq_len=SWITCH) as llm:
        (result,) = llm.generate(random_prompts(SWITCH - 1), exactly(1))
    assert result.outputs[0].token_ids == [logits_of(model, result.prompt_token_ids)[-1].argmax()]
    assert count(compiled[0], ops.cached_lengths) == 0
