import math
import pickle

import numpy as np
import pytest

from autodeploy import OptionError, SamplingParams


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1, not 0"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"min_tokens": 33}, "min_tokens must be an integer from 0 to 32"),
        ({"n": 0}, "n must"),
        ({"n": None}, "n must"),
        ({"temperature": math.nan}, "temperature must be a number from 0 to 1e.06, not nan"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"top_k": -2}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"min_p": -0.1}, "min_p"),
        ({"seed": 2**64}, "seed"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": math.inf}, "presence_penalty"),
        ({"logit_bias": {100: 1}}, "logit_bias token id must be an integer from 0 to 99"),
        ({"logit_bias": {-1: 1}}, "logit_bias token id"),
        ({"logit_bias": {1: math.nan}}, "logit bias"),
        ({"logit_bias": np.zeros(100)}, "logit_bias must be a dict"),
        ({"stop": ""}, "Each stop must be a string"),
        ({"stop": [3]}, "Each stop must be a string"),
        ({"stop_token_ids": [100]}, "stop token id"),
        ({"stop_token_ids": [-1]}, "stop token id"),
        ({"stop_token_ids": 3}, "stop_token_ids must be a list"),
        ({"end_id": 100}, "end_id"),
        ({"logprobs": 129}, "logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"ignore_eos": "yes"}, "True or False"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"logits_processor": [3]}, "must be a function"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"guided_decoding": {}}, "must be a GuidedDecodingParams"),
    ],
)
def test_a_bad_value_is_named(settings, message):
    with pytest.raises(OptionError, match=message):
        SamplingParams(**settings).checked(100)


def test_a_misspelt_attribute_is_not_ignored():
    params = SamplingParams()
    params.max_token = 3
    with pytest.raises(OptionError, match="Did you mean 'max_tokens'"):
        params.checked(100)


@pytest.mark.parametrize(
    ("settings", "greedy"),
    [
        ({}, True),
        ({"seed": 1}, True),
        ({"temperature": 0, "top_p": 0.9}, True),
        ({"temperature": 1e-9}, True),
        ({"temperature": 1, "top_k": 1}, True),
        ({"top_p": 0}, True),
        ({"temperature": 1}, False),
        ({"top_k": 2}, False),
        ({"top_p": 1}, False),
        ({"min_p": 0.1}, False),
    ],
)
def test_when_it_is_greedy(settings, greedy):
    assert SamplingParams(**settings).is_greedy == greedy


def test_the_checked_copy_shares_nothing_with_the_original():
    params = SamplingParams(stop=["a"], stop_token_ids=[np.int64(1)], logit_bias={2: 1}, logprobs=True)
    own, before = params.checked(100), pickle.loads(pickle.dumps(params))
    assert params == before
    for collection in (params.stop, params.stop_token_ids, params.logit_bias):
        collection.clear()
    assert (own.stop, own.stop_token_ids, own.logit_bias, own.logprobs) == (["a"], [1], {2: 1.0}, 0)
