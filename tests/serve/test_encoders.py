import openai
import pytest

from autodeploy import SamplingParams
from support import vocabularies
from support.engines import start
from support.seq2seq import tiny_seq2seq
from support.servers import NAME, Running, chat_tokenizer


@pytest.mark.slow
def test_completions_feed_the_encoder():
    model = tiny_seq2seq("bart", depth=1, vocab_size=vocabularies.SIZE + 16)
    with Running(llm := start(model, tokenizer=chat_tokenizer())) as server:
        expected = llm.generate("the cat sat", SamplingParams(max_tokens=5))
        request = {"model": NAME, "prompt": "the cat sat", "max_tokens": 5, "temperature": 0}
        reply = server.client.completions.create(**request)
        pieces = [chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True)]
        assert reply.choices[0].text == "".join(pieces) == expected.outputs[0].text
        assert reply.usage.prompt_tokens == len(llm.tokenizer.encode("the cat sat")) + 1
        with pytest.raises(openai.BadRequestError, match="cannot be echoed"):
            server.client.completions.create(**request, echo=True)
