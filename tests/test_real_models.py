import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from autodeploy import SamplingParams
from support.engines import start

pytestmark = pytest.mark.hub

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
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_greedy_tokens_equal_transformers(name):
    with start(name, max_num_tokens=32) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=10))

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model, inputs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer(PROMPTS, padding=True)
    inputs = inputs.convert_to_tensors("pt")
    generated = model.generate(**inputs, max_new_tokens=10, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    for prompt, result, tokens in zip(
        PROMPTS, results, generated[:, inputs.input_ids.shape[1] :].tolist(), strict=True
    ):
        if tokenizer.eos_token_id in tokens:
            tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (tokenizer.encode(prompt), tokens)
        assert result.outputs[0].text == tokenizer.backend_tokenizer.decode(tokens)
