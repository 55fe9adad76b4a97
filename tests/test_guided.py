import dataclasses
import json
import re
from typing import Literal

import pydantic
import pytest
import torch

from autodeploy import EngineError, GuidedDecodingParams, OptionError, SamplingParams
from autodeploy.runtime import sampler
from autodeploy.runtime.grammar import Cursor, Masks
from autodeploy.runtime.runner import Runner
from support import vocabularies
from support.engines import exactly, small_model, start, token_ids


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "狐"]
    name: str = pydantic.Field(max_length=4)
    legs: int = pydantic.Field(ge=0, le=8)


SCHEMA = Pet.model_json_schema()
REGEX = r"(ok|no) \d{2}/[é🙃]{1,3}"
CHOICES = ['a "b"\n', "日本\x7f", " the cat", ""]
GUIDES = [
    (GuidedDecodingParams(json=Pet), Pet.model_validate_json),
    (GuidedDecodingParams(json=json.dumps(SCHEMA)), Pet.model_validate_json),
    (GuidedDecodingParams(regex=REGEX), re.compile(REGEX).fullmatch),
    (GuidedDecodingParams(choice=CHOICES), CHOICES.__contains__),
    (GuidedDecodingParams(grammar='start: "(" start? ")"'), re.compile(r"\(+\)+").fullmatch),
    (GuidedDecodingParams(grammar='root ::= "x" [0-3]'), re.compile("x[0-3]").fullmatch),
]


def guided(guide, **params):
    return SamplingParams(**{"max_tokens": 200, "temperature": 1, "seed": 0} | params, guided_decoding=guide)


def engine(tokenizer=vocabularies.byte_level, **options):
    model = small_model("llama", vocab_size=vocabularies.SIZE + 5, max_position_embeddings=256, eos_token_id=2)
    return start(model, tokenizer=tokenizer(), **options)


@pytest.fixture(scope="module")
def llm():
    with engine(cuda_graph_config={}, kv_cache_config={"max_tokens": 256, "tokens_per_block": 4}) as llm:
        yield llm


def assert_all_follow(llm, n):
    """In one batch, beside a request with no guide."""
    results = llm.generate(["the cat"] * (len(GUIDES) + 1), [exactly(9), *(guided(guide, n=n) for guide, _ in GUIDES)])
    assert token_ids(results[:1]) == token_ids([llm.generate("the cat", exactly(9))])
    for result, (_, accepts) in zip(results[1:], GUIDES, strict=True):
        for output in result.outputs:
            assert output.finish_reason == "stop" and accepts(output.text), output.text


def test_random_weights_follow_every_kind_of_guide(llm):
    assert_all_follow(llm, 1)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [vocabularies.byte_level, vocabularies.sentencepiece])
def test_guides_hold_over_slices_of_logits(tokenizer, monkeypatch):
    monkeypatch.setattr(sampler, "_SLICE_LINES", 5)
    with engine(tokenizer) as llm:
        assert_all_follow(llm, 8)


@pytest.mark.gpu
def test_guides_hold_on_a_gpu():
    with engine(device="cuda") as llm:
        assert_all_follow(llm, 40)


def test_a_preempted_sequence_keeps_its_place_in_the_grammar(llm, monkeypatch):
    monkeypatch.setattr("autodeploy.runtime.scheduler._RESERVED_GROWTH", 1)
    before, pattern = llm.stats().preemptions, "([0-4][5-9]){20}"
    outputs = llm.generate("a", guided(GuidedDecodingParams(regex=pattern), n=8)).outputs
    assert all(re.fullmatch(pattern, output.text) for output in outputs) and llm.stats().preemptions > before


def test_steps_overlap_beside_a_grammar_and_give_the_same_tokens(llm, monkeypatch):
    params, launch, earlier, overlapped = guided(GuidedDecodingParams(regex=REGEX), n=3), Runner.launch, [], []
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine, "limits", dataclasses.replace(llm._engine.limits, overlap=False))
        expected = llm.generate("a", params).outputs

    def spy(*arguments):
        overlapped.append(bool(earlier) and earlier[-1].waited_s is None)
        earlier.append(launch(*arguments))
        return earlier[-1]

    monkeypatch.setattr(Runner, "launch", spy)
    assert llm.generate("a", params).outputs == expected
    assert len(overlapped) > 5 and all(overlapped[1:])


def test_a_guide_takes_the_likeliest_token_that_fits_and_no_bias_undoes_it(llm):
    ids = {digit: llm.tokenizer.convert_tokens_to_ids(digit) for digit in "0123"}
    params = guided(GuidedDecodingParams(regex="[0-2]"), temperature=0, logit_bias={ids["3"]: 1e9, ids["1"]: 1e3})
    assert llm.generate("a", params).outputs[0].text == "1"
    params = guided(GuidedDecodingParams(json_object=True), logit_bias={llm.tokenizer.encode("}")[-1]: 1e3})
    assert llm.generate("a", dataclasses.replace(params, end_id=2)).outputs[0].text.replace(" ", "")[0] == "{"


def test_a_grammar_that_fails_on_the_way_fails_only_its_request(llm, monkeypatch):
    monkeypatch.setattr(Cursor, "advance", lambda cursor, tokens: cursor.matcher.consume_token(0))
    handles = [llm.generate_async("a", params) for params in (exactly(5), guided(GUIDES[0][0], n=2))]
    with pytest.raises(EngineError, match="cannot be followed"):
        handles[1].result()
    assert len(handles[0].result().outputs[0].token_ids) == 5


def test_a_grammar_that_fails_is_not_tried_for_each_of_its_sequences(llm):
    broken, sound = (llm._intake._grammar(guided(GuidedDecodingParams(grammar=f'start: "{text}"'))) for text in "ab")
    cursors = {line: Cursor(sound if line == 3 else broken, 0) for line in range(40)}
    cursors[0].matcher.consume_token(0)
    for line in cursors.keys() - {0, 3}:
        cursors[line].matcher = None
    assert Masks(torch.device("cpu")).fill(cursors).keys() == cursors.keys() - {3}


def test_large_bounds_move_inwards(llm):
    low, high = 2**53 + 1, 2**53 + 7
    guide = GuidedDecodingParams(json={"type": "integer", "minimum": low, "maximum": high})
    assert all(low <= int(output.text) <= high for output in llm.generate("a", guided(guide, n=6)).outputs)
    guide = GuidedDecodingParams(json={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})
    assert abs(int(llm.generate("a", guided(guide)).outputs[0].text)) < 2**63


def test_thousands_of_choices_and_a_thousand_optional_properties_are_followed(llm):
    choices = [str(number) for number in range(5000)]
    outputs = llm.generate("a", guided(GuidedDecodingParams(choice=choices), n=4)).outputs
    assert all(output.finish_reason == "stop" and output.text in choices for output in outputs)
    schema = {"properties": {key: {"const": 1} for key in choices[:1024]}, "additionalProperties": False}
    params = guided(
        GuidedDecodingParams(json=schema | {"type": "object"}), logit_bias={llm.tokenizer.encode("}")[-1]: 9}
    )
    assert json.loads(llm.generate("a", params).outputs[0].text).keys() <= set(choices)


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("guide", "params", "words"),
    [
        ({}, {}, "exactly one"),
        ({"regex": "a", "json_object": True}, {}, "exactly one"),
        ({"regexp": "a"}, {}, "Did you mean 'regex'"),
        ({"regex": "a(?=b)"}, {}, "look-around"),
        ({"regex": r"[^\s\S]"}, {}, "no text can match"),
        pytest.param({"regex": "((a{1000}){1000}){1000}"}, {}, "cannot be enforced", marks=pytest.mark.slow),
        ({"json": {"enum": [[1234567890123456789]]}}, {}, "would be rounded"),
        ({"regex": "a?" * 5000}, {}, "The limit is 8,192"),
        ({"regex": "\ud800"}, {}, "Unicode"),
        ({"choice": "ab"}, {}, "a list"),
        ({"grammar": "("}, {}, "neither Lark nor GBNF"),
        ({"json": "{"}, {}, "not JSON"),
        ({"json": {"not": {}}}, {}, "Unimplemented keys"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, {}, "Unsatisfiable"),
        ({"json": {"$ref": "other.json"}}, {}, "'other.json' is not present"),
        ({"json": {"x-guidance": {"lenient": True}}}, {}, "x-guidance"),
        ({"json": {"properties": dict.fromkeys(map(str, range(1025)), True)}}, {}, "1,025 keys"),
        ({"json": chain(1000)}, {}, "levels deep"),
        ({"regex": "a"}, {"ignore_eos": True}, "ignore_eos"),
        ({"regex": "a"}, {"end_id": -1}, "end_id"),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, guide, params, words):
    with pytest.raises(OptionError, match=words):
        llm.generate("a", guided(GuidedDecodingParams(**guide), **params))
