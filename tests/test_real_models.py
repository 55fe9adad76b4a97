import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from autodeploy import SamplingParams
from support.engines import logits_of, start
from support.marks import THOROUGH

pytestmark = [pytest.mark.hub, pytest.mark.oldest]

PROMPTS = [
    "Hi",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "The river rose overnight, and by morning the lower field was a lake. Nobody in the village was surprised, for",
]


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "EleutherAI/pythia-14m",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=THOROUGH),
    ],
)
def test_greedy_tokens_equal_transformers(name):
    with start(name, max_num_tokens=32) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=10))

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for prompt, result in zip(PROMPTS, results, strict=True):
        given, tokens = tokenizer.encode(prompt), result.outputs[0].token_ids
        assert result.prompt_token_ids == given
        assert tokens == logits_of(model, given + tokens)[len(given) - 1 : -1].argmax(-1).tolist()
        assert tokenizer.eos_token_id not in tokens[:-1] and (len(tokens) == 10 or tokens[-1] == tokenizer.eos_token_id)
        assert result.outputs[0].text == tokenizer.backend_tokenizer.decode(tokens)
