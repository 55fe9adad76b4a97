import random

import pytest
from transformers import AutoTokenizer

from autodeploy.runtime.text import Detokenizer, Stops, Text
from support.vocabularies import BOS, EOS, SIZE, byte_level, random_text, sentencepiece

BROKEN = "\ufffd"


@pytest.fixture(params=[byte_level, sentencepiece])
def tokenizer(request):
    return request.param()


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces(tokenizer, prompt, groups, skip=True):
    detokenizer = Detokenizer(tokenizer.backend_tokenizer, prompt, skip)
    return [detokenizer.feed(group, last=index == len(groups) - 1) for index, group in enumerate(groups)]


def groupings(chance, tokens):
    cuts = sorted(chance.choices(range(len(tokens) + 1), k=3))
    some = [tokens[start:end] for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]
    return [[tokens], [*([token] for token in tokens), []], some]


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_continue_the_prompt_and_never_break_a_character(tokenizer, skip):
    chance, decode = random.Random(0), tokenizer.backend_tokenizer.decode
    for _ in range(300):
        tokens = tokenizer.encode(random_text(chance, 10))
        whole = [n for n in range(1, len(tokens) + 1) if BROKEN not in decode(tokens[:n])]
        for n in sorted(chance.choices(whole, k=2), reverse=True):
            tokens[n:n] = [BOS] * chance.choice([0, 1, 8, 40])
        cut = chance.choice([n for n in range(1, len(tokens)) if BROKEN not in decode(tokens[:n])])
        expected = decode(tokens, skip).removeprefix(decode(tokens[:cut], skip))
        for groups in groupings(chance, tokens[cut:]):
            assert "".join(pieces(tokenizer, tokens[:cut], groups, skip)) == expected, (tokens, cut)


def test_any_tokens_give_one_text_however_they_are_grouped(tokenizer):
    chance = random.Random(1)
    for _ in range(1500):
        pool = [*range(SIZE), *encode(tokenizer, random_text(chance, 40)) * chance.choice([0, 1, 9]), *[BOS] * 20]
        prompt, tokens = (chance.choices(pool, k=chance.randint(1, most)) for most in (8, chance.choice([4, 40])))
        texts = {"".join(pieces(tokenizer, prompt, groups)) for groups in groupings(chance, tokens)}
        assert len(texts) == 1, (prompt, tokens)


def test_byte_level_text_equals_the_librarys_even_when_bytes_are_invalid():
    chance, tokenizer = random.Random(2), byte_level()
    high = [token for token in range(SIZE) if BROKEN in tokenizer.decode([token])]
    for _ in range(500):
        tokens = chance.choices(chance.choice([high, range(SIZE)]), k=chance.randint(1, 60))
        expected = tokenizer.backend_tokenizer.decode(tokens)
        for groups in groupings(chance, tokens):
            assert "".join(pieces(tokenizer, [BOS], groups)) == expected, groups


def test_invalid_bytes_are_not_held_back_for_long(tokenizer):
    stray = encode(tokenizer, "\U0010ffff")[-1]
    prompt = encode(tokenizer, "ok")
    streamed = pieces(tokenizer, prompt, [[stray]] * 200 + [encode(tokenizer, "ok cat 🙂")[len(prompt) :]])
    assert all(len("".join(streamed[:count])) >= count - 20 for count in range(200))
    assert "".join(streamed) == BROKEN * 200 + " cat 🙂"


def test_a_replacement_character_in_the_prompt_does_not_cost_the_next_word_its_space():
    tokenizer = sentencepiece()
    for groups in groupings(random.Random(0), encode(tokenizer, "cat sat")):
        assert "".join(pieces(tokenizer, encode(tokenizer, f"the {BROKEN}"), groups)) == " cat sat"


@pytest.mark.hub
def test_gpt2_streams_an_emoji_whole():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokens = [482, 12520, 99, 232]
    assert pieces(tokenizer, [50256], [[token] for token in tokens]) == ["ok", "", "", " 🦊"]


@pytest.mark.parametrize("keep_stop", [False, True])
def test_text_ends_at_the_first_stop_string_and_shows_nothing_that_it_takes_back(tokenizer, keep_stop):
    chance = random.Random(3)
    for _ in range(300):
        whole = random_text(chance, 12).strip()
        starts = chance.choices(range(len(whole)), k=2)
        stops = [whole[start : start + chance.randint(1, 9)] + chance.choice(["", "", "#"]) for start in starts]
        found = [(whole.find(stop) + len(stop), whole.find(stop), stop) for stop in stops if stop in whole]
        end, start, expected_stop = min(found, default=(None, None, None))
        expected = whole[: end if keep_stop else start]

        text, tokens = Text(Detokenizer(tokenizer.backend_tokenizer, [BOS], True), stops, keep_stop), [EOS]
        tokens[:0] = encode(tokenizer, whole)
        for token in tokens:
            stop = text.feed([token], last=token == EOS)
            assert expected.startswith(text.visible)
            if stop is not None:
                break
        assert (text.visible, stop) == (expected, expected_stop)


def test_the_index_of_stops_agrees_with_trying_each():
    chance = random.Random(4)
    for _ in range(2000):
        text, *stops = ("".join(chance.choices("ab🙂", k=chance.randint(1, most))) for most in (12, 2, 4, 4, 6))
        seen, index = chance.randint(0, len(text)), Stops(stops := stops[chance.randint(0, 3) :])
        ends = [(end, stop) for end in range(seen + 1, len(text) + 1) for stop in stops if text[:end].endswith(stop)]
        assert index.first_after(text, seen) == min(ends, key=lambda x: (x[0], -len(x[1])), default=None)
        starts = (n for n in range(len(text) + 1) for stop in stops if stop[:-1].startswith(text[n:]))
        assert index.partial_start(text) == min(starts)


def test_a_token_is_not_compared_with_every_stop_nor_with_all_the_text_that_is_held_back():
    comparisons = []

    class Counted(str):
        def startswith(self, prefix):
            comparisons.append(prefix)
            return super().startswith(prefix)

    tokenizer, whole = byte_level(), "the cat sat on the mat " * 40
    stops = [Counted(f"{whole}#"), *(Counted(f" {number}") for number in range(200))]
    text, tokens = Text(Detokenizer(tokenizer.backend_tokenizer, [BOS], True), stops, False), encode(tokenizer, whole)
    assert not any(text.feed([token], last=False) for token in tokens) and not text.visible
    assert len(comparisons) <= len(tokens)
