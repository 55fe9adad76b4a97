import pytest

from autodeploy.runtime.text import Detokenizer
from autodeploy.serve.logprobs import Spellings, TextLogprobs
from support import vocabularies


@pytest.mark.parametrize("words_before", ["", "the"])
def test_offsets_follow_the_text_when_its_first_space_is_dropped(words_before):
    tokenizer = vocabularies.sentencepiece()
    backend, prompt = tokenizer.backend_tokenizer, tokenizer.encode(words_before, add_special_tokens=False)
    prompt, tokens = [tokenizer.eos_token_id, *prompt], tokenizer.encode("the cat sat", add_special_tokens=False)
    text = Detokenizer(backend, prompt, True).feed(tokens, last=True)
    assert text.startswith(" ") == bool(words_before)
    lists = TextLogprobs(Spellings(backend), prompt, True).extend(tokens, [None] * len(tokens))
    assert [text[offset:].startswith(name) for name, offset in zip(lists["tokens"], lists["text_offset"], strict=True)][
        1:
    ] == [True] * (len(tokens) - 1)
