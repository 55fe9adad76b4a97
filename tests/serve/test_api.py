import asyncio
import json

import numpy as np
import openai
import pytest

from autodeploy import __version__
from autodeploy.errors import ModelLoadError
from autodeploy.serve.logprobs import Spellings
from autodeploy.serve.sampling import read_defaults
from support.chat_templates import TOOLS
from support.engines import TOLERANCE, Gate, exactly, logits_of, start
from support.servers import HI, NAME, Borrowed, Running, both_ways
from support.vocabularies import BOS, byte_level, sentencepiece

ENDLESS = {"extra_body": {"ignore_eos": True}}


def streamed_texts(chunks):
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert reasons.get(choice.index) is None
        texts[choice.index], reasons[choice.index] = texts.get(choice.index, "") + choice.text, choice.finish_reason
    return [(texts[index], reasons[index]) for index in range(len(texts))]


def test_the_server_describes_itself(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == (NAME, 2048) and server.client.models.retrieve(NAME) == card
    assert server.fetch("/health")[0] == 200
    assert json.loads(server.fetch("/version")[1]) == {"version": __version__}
    text = server.fetch("/openapi.json")[1]
    schemas = json.loads(text)["components"]["schemas"]
    assert {part.split('"')[0] for part in text.split("#/components/schemas/")[1:]} <= schemas.keys() >= {"Message"}


@pytest.mark.parametrize("prompt", ["the cat", [5, 6, 7], ["the cat", "sat"], [[5, 6], [7]]])
def test_completions_are_the_engines_streamed_or_not(server, llm, prompt):
    results = llm.generate(prompt, exactly(6, n=2, temperature=1, seed=3))
    results = results if isinstance(results, list) else [results]
    expected = [(output.text, "length") for result in results for output in result.outputs]
    fields = {"max_tokens": 6, "n": 2, "seed": 3, **ENDLESS}
    whole = server.complete(prompt, **fields)
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == expected
    assert [choice.index for choice in whole.choices] == list(range(len(expected)))
    tokens = sum(len(result.prompt_token_ids) for result in results), 6 * len(expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        *tokens,
        sum(tokens),
    )

    chunks = list(server.complete(prompt, **fields, stream=True, stream_options={"include_usage": True}))
    assert streamed_texts(chunks) == expected and len({chunk.id for chunk in chunks}) == 1
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


def test_chat_is_the_engines_and_the_tenth_request_behaves_as_the_first(server, llm):
    expected = llm.chat(HI, exactly(4, n=2, temperature=0.7, seed=1)).outputs
    for _ in range(5):
        choices = both_ways(server, max_completion_tokens=4, n=2, temperature=0.7, seed=1, **ENDLESS)
        assert choices == [(output.text, "", [], "length") for output in expected]


def test_the_async_client_gets_each_token_as_it_comes(server):
    gate = server.llm.processor = Gate()

    async def talk():
        async with openai.AsyncOpenAI(**server.options) as client:
            fields = {"model": NAME, "messages": HI, "max_tokens": 3, "temperature": 0}
            fields["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
            stream, tokens = await client.chat.completions.create(**fields, stream=True), []
            for _ in range(3):
                gate.wait()
                gate.release()
                tokens.append((await anext(stream)).choices[0].token_ids)
            gate.open()
            assert [chunk async for chunk in stream] == []
            return tokens, (await client.chat.completions.create(**fields)).choices[0].token_ids

    streamed, whole = asyncio.run(talk())
    assert streamed == [[token] for token in whole]


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("ok 🙃\u2028é", {}, ("ok 🙃\u2028é", "stop")),
        ("  the mat \n", {}, ("  the mat \n", "stop")),
        ("the cat stop here", {"stop": "t sto"}, ("the ca", "stop")),
        ("the cat stop here", {"stop": ["cat stop"], "max_tokens": 2}, ("the cat", "length")),
    ],
    ids=["characters", "spaces", "a stop across tokens", "part of a stop at the limit"],
)
def test_text_is_the_same_streamed_or_not(server, said, fields, expected):
    server.say(said)
    fields = {"max_tokens": 30} | fields
    assert both_ways(server, **fields) == [(expected[0], "", [], expected[1])]
    assert streamed_texts(server.complete(**fields, stream=True)) == [expected]
    lines = server.fetch("/v1/completions", {"prompt": "a", "stream": True} | fields)[1].splitlines()
    assert all(line.startswith("data: ") for line in lines[::2]) and lines[-2] == "data: [DONE]"


def test_text_parts_give_the_prompt_of_a_string_with_one_bos(server):
    server.chat(max_tokens=1)
    parts = [{"type": "text", "text": "the "}, {"type": "refusal", "refusal": "cat"}]
    server.chat([{"role": "user", "content": parts, "refusal": None}], max_tokens=1)
    (first, _), (second, _) = server.llm.submitted[-2:]
    assert first == second and first["prompt_token_ids"].count(BOS) == 1
    server.chat([{"role": "developer", "content": "ok"}, *HI], max_tokens=1)
    assert server.llm.submitted[-1][0]["prompt"].startswith("<s>system: ok")


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, model, max_tokens):
    prompt = "the</s> cat 🙃 sat"
    fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0, "n": 2}
    reply = server.complete(prompt, **fields, extra_body={"return_token_ids": True, "ignore_eos": True})
    choice, prompt_ids = reply.choices[1], server.llm.tokenizer.encode(prompt)
    tokens, scores = prompt_ids + choice.token_ids, choice.logprobs
    assert choice.text.startswith(prompt) and reply.usage.completion_tokens == 2 * max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    reference = logits_of(model, tokens).log_softmax(-1)[:-1]
    np.testing.assert_allclose(scores.token_logprobs[1:], reference[range(len(reference)), tokens[1:]], atol=TOLERANCE)
    best = [list(top.values())[:2] for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, reference.topk(2).values, atol=TOLERANCE)
    for name, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[1 : len(prompt_ids)]:
        assert name.startswith("bytes:") or choice.text[offset:].startswith(name)

    chunks = [chunk.choices[0] for chunk in server.complete(prompt, **fields, **ENDLESS, stream=True)]
    chunks = [chunk for chunk in chunks if chunk.index == 1]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    for name in ("tokens", "text_offset"):
        assert [item for chunk in chunks for item in getattr(chunk.logprobs, name)] == getattr(scores, name)


def test_a_long_echo_waits_for_all_of_the_prompts_scores(server):
    chunks = server.complete([5] * 600, echo=True, logprobs=0, max_tokens=1, n=2, stream=True)
    assert [len(chunk.choices[0].logprobs.tokens) for chunk in chunks] == [601, 601]


def test_chat_logprobs_have_each_tokens_bytes_and_the_likeliest(server, model):
    server.say("ok 🙃")
    entries = server.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "ok 🙃</s>".encode()
    reference = logits_of(model, server.llm.submitted[-1][0]["prompt_token_ids"])[-1].log_softmax(-1)
    np.testing.assert_allclose([top.logprob for top in entries[0].top_logprobs], reference.topk(3)[0], atol=TOLERANCE)
    chunks = server.chat(logprobs=True, top_logprobs=3, stream=True)
    assert [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content] == [
        e.token for e in entries
    ]


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
def test_spellings_join_to_the_texts_bytes(tokenizer):
    spellings, text = Spellings(tokenizer().backend_tokenizer), "the naïve 🙃 語 \ufffd\n"
    data = b"".join(spellings.of(token)[1] for token in tokenizer().encode(text, add_special_tokens=False))
    assert data.removeprefix(b" ") == text.encode()


def test_every_sampling_field_reaches_the_engine(server):
    fields = {"max_tokens": 3, "min_tokens": 1, "n": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1}
    fields |= {"seed": 4, "presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "stop": ["x"]}
    fields |= {"stop_token_ids": [9], "include_stop_str_in_output": True, "ignore_eos": True}
    fields |= {"skip_special_tokens": False, "truncate_prompt_tokens": 2, "add_special_tokens": False}
    assert server.fetch("/v1/completions", {"prompt": "a", "logit_bias": {"7": 2}, "suffix": None} | fields)[0] == 200
    params = server.llm.submitted[-1][1]
    assert {name: getattr(params, name) for name in fields} == fields and params.logit_bias == {7: 2}


def test_defaults_come_from_the_generation_config(llm, tmp_path):
    assert read_defaults(tmp_path) == {}
    config = tmp_path / "generation_config.json"
    config.write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": null, "max_new_tokens": 2}')
    with Running(Borrowed(llm), read_defaults(tmp_path)) as server:
        server.chat()
        server.complete(temperature=0.9, max_tokens=1)
        server.service.defaults["max_tokens"] = 2048
        server.say("ok")
        server.chat()
    seen = [(params.temperature, params.top_k, params.max_tokens) for _, params in server.llm.submitted]
    assert seen == [(0.6, 20, 2), (0.9, 20, 1), (0.6, 20, None)]
    config.write_text('{"do_sample": false, "temperature": 0.6}')
    assert read_defaults(tmp_path) == {"temperature": 0}
    config.write_text('{"top_p": 7}')
    with pytest.raises(ModelLoadError, match="top_p"):
        read_defaults(tmp_path)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, NAME),
        ({"temprature": 1}, 400, "Did you mean 'temperature'"),
        ({"suffix": "x"}, 400, "unsupported field 'suffix'"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [[5], [-1]]}, 400, "Prompt 1: The prompt has the token id -1"),
        ({"prompt": [5, "a"]}, 400, "prompt[1]"),
        ({"prompt": [10**30]}, 400, "integer token ids"),
        ({"prompt": [5] * 2048}, 400, "allows 2048"),
        ({"prompt": ["a"] * 2049}, 400, "The limit is 2,048"),
        ({"prompt": ["a"] * 100, "n": 128}, 400, "The limit is 4,160"),
        ({"n": 129}, 400, "128"),
        ({"best_of": 2}, 400, "best_of"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": "3"}, 400, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, 400, "logit_bias"),
        ({"stream_options": {"include_usage": True}}, 400, "stream=true"),
        ({"stream": True, "stop": [""]}, 400, "stop"),
        ({"response_format": {"type": "regex"}}, 400, "go together"),
        (schema_format({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
        (schema_format({"description": "x" * 2**17}), 400, "The limit is 131,072"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content[0].type"),
        ({"messages": HI, "top_logprobs": 2}, 400, "logprobs=true"),
        ({"messages": HI, "max_tokens": 1, "max_completion_tokens": 2}, 400, "only one"),
        ({"messages": HI * 8193}, 400, "at most 8192"),
        ({"messages": [{"role": "user", "content": "ab " * 200_000}]}, 400, "600,000 characters"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, 400, "function_call"),
        ({"messages": HI, "chat_template_kwargs": {"content": 1}}, 400, "no option 'content'"),
        ({"messages": HI, "store": True}, 400, "store"),
        ({"messages": HI, "reasoning_effort": "low"}, 400, "no option 'reasoning_effort'"),
        ({"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, 400, "no option 'chat_template'"),
        ({"messages": HI, "tool_choice": "required"}, 400, "not in tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_openais_shape(server, fields, status, words):
    path, body = (
        ("/v1/chat/completions", fields) if "messages" in fields else ("/v1/completions", {"prompt": "a"} | fields)
    )
    got, text = server.fetch(path, body)
    error = json.loads(text)["error"]
    assert got == status and words in error["message"] and error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    ["", "[]", '{"prompt": "a"', '{"prompt": "\\ud800"}', '{"prompt": "a", "temperature": NaN}', "[" * 9999, b"\xff"],
    ids=range(7),
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    assert server.fetch("/v1/completions", body)[0] == 400


def test_other_routes_methods_and_types_are_refused(server):
    for status, reply in {
        404: server.fetch("/v1/embeddings", {}),
        405: server.fetch("/v1/completions"),
        415: server.fetch("/v1/completions", {"prompt": "a"}, {"Content-Type": "text/plain"}),
    }.items():
        assert reply[0] == status and json.loads(reply[1])["error"]["message"]
    with pytest.raises(openai.NotFoundError, match=r"text model.*/v1/completions"):
        server.client.audio.transcriptions.create(model=NAME, file=b"")


def test_an_earlier_refusal_stays_in_the_conversation(server):
    for reply in ({"content": "the dog"}, {"refusal": "the dog"}):
        server.chat([*HI, {"role": "assistant", **reply}, *HI], max_tokens=1)
    assert server.llm.submitted[-1][0] == server.llm.submitted[-2][0]


def test_a_request_that_offers_http_2_keeps_its_body(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    status, text = server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 2, "stream": True}, offer)
    assert status == 200 and text.endswith("[DONE]\n\n")


def test_chat_without_a_template_is_a_clear_400(llm, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", None)
    with Running(Borrowed(llm)) as server, pytest.raises(openai.BadRequestError, match="no chat template"):
        server.chat()


def test_a_request_that_fails_in_the_engine_fails_alone(server):
    server.llm.processor = lambda request_id, logits, *rest: logits.fill_(float("nan"))
    with pytest.raises(openai.InternalServerError, match="NaN"):
        server.complete()
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.complete(["a", "b"], stream=True))
    assert server.fetch("/health")[0] == 200


def test_metrics_count_tokens_responses_and_times(server):
    def read():
        return np.array(
            [
                server.metric("generated_tokens_total"),
                server.metric("http_responses_total", route="/v1/completions", status="200"),
                server.metric("sequences_finished_total", reason="length"),
                server.metric("time_to_first_token_seconds_count"),
                server.metric("request_seconds_count"),
            ]
        )

    before = read()
    server.complete(max_tokens=3, n=2, **ENDLESS)
    list(server.complete(max_tokens=4, stream=True, **ENDLESS))
    status, text = server.fetch("/metrics")
    assert status == 200 and "# TYPE autodeploy_sequences_running gauge" in text
    assert (read() - before).tolist() == [10, 2, 3, 1, 2]


@pytest.mark.slow
def test_a_model_without_a_tokenizer_serves_token_ids(model):
    with start(model) as llm, Running(llm) as server:
        reply = server.complete([5, 6], temperature=0, max_tokens=3, extra_body={"return_token_ids": True})
        assert reply.choices[0].token_ids == llm.generate([5, 6], exactly(3)).outputs[0].token_ids
        for request in (server.chat, lambda: server.complete([5, 6])):
            with pytest.raises(openai.BadRequestError):
                request()


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_model_answers_in_a_schema_and_calls_a_tool():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with start("HuggingFaceTB/SmolLM2-135M-Instruct") as llm, Running(llm, {"temperature": 0}) as server:
        reply = server.chat(question, **schema_format(TOOLS[0]["function"]["parameters"]))
        assert json.loads(reply.choices[0].message.content)["city"] == "Paris"
        question = [{"role": "user", "content": "Will it rain in Paris?"}]
        (call,) = server.chat(question, tools=TOOLS[:1], tool_choice="required").choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("rain", "Paris")


def test_a_schema_is_not_translated_again_for_each_prompt(server, monkeypatch):
    vetted = []
    monkeypatch.setattr("autodeploy.runtime.guided._vet", vetted.append)
    wanted = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": 7}}}
    reply = server.complete(["the cat"] * 12, extra_body={"response_format": wanted})
    assert [choice.text for choice in reply.choices] == ["7"] * 12 and len(vetted) <= 2
