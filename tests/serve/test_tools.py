import contextlib
import json
import random

import jsonschema
import openai
import pydantic
import pytest

from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import ApiError
from autodeploy.serve.plan import Plan
from autodeploy.serve.protocol import ChatRequest
from autodeploy.serve.syntax import COMMON_SYNTAX, CallSyntax
from support import chat_templates as templates
from support.chat_templates import TOOLS, tool
from support.engines import saying
from support.servers import HI, NAME, Borrowed, Running, both_ways, chat_tokenizer

OSLO, ODD = '{"city": "Oslo"}', '{"city": "}\\"</tool_call>\\\\", "days": 2}'
SYNTAXES = {
    "TAGGED": COMMON_SYNTAX,
    "BARE": CallSyntax('{"name": "', '", "parameters": ', None, "}"),
    "LISTED": CallSyntax('[CALLS] [{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
    "FENCED": CallSyntax("<calls><f>", "\n```json\n", "\n```<f>", "\n```</calls>"),
}
RAIN = COMMON_SYNTAX.write([("rain", OSLO)])


def dialect(template, responses=None):
    tokenizer = chat_tokenizer(getattr(templates, template))
    tokenizer.response_template = responses
    return Dialect(tokenizer)


def read(dialect, text, reason="stop", prompt="assistant:", **fields):
    """The content, reasoning and calls, which must be the same however the text is cut."""
    plan, results = Plan(dialect, ChatRequest.model_validate({"messages": HI, "tools": TOOLS} | fields)), []
    some = (sorted(random.Random(seed).choices(range(len(text) + 1), k=4)) for seed in range(6))
    for cuts in ([], range(len(text) + 1), *some):
        reader, texts, calls = plan.reader(prompt), {"content": "", "reasoning_content": ""}, []
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            ending = (reason, "</s>" * (reason == "stop")) if end is None else (None,)
            for kind, piece in reader.read(text[start:end], *ending):
                if kind in texts:
                    texts[kind] += piece
                else:
                    calls.append((piece, "") if kind == "name" else (calls[-1][0], calls.pop()[1] + piece))
        results.append((*texts.values(), calls))
    assert results == [results[0]] * len(results)
    return results[0]


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_templates_way_of_writing_calls_is_learned_and_read_back(name):
    learned = dialect(name)
    assert (
        learned.calls.native
        and learned.calls.syntax == SYNTAXES[name]
        and learned.calls.argument_text == (name == "FENCED")
    )
    calls = [("rain", ODD), ("wind", "{}")][: 1 + bool(learned.calls.syntax.between)]
    text = learned.calls.syntax.write(calls)
    assert read(learned, f"One moment.\n{text}\n") == ("One moment.", "", calls)
    for end in range(len(text)):
        content, _, found = read(learned, text[:end], "length")
        assert content == text[:end] if not found else ODD.startswith(found[0][1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b> {x} <think> \n", (" plain <b> {x} <think> \n", "", [])),
        ("<think>\nhm <tool_call>\n</think>\n\nYes. ", ("Yes.", "hm <tool_call>", [])),
        ("<think>never ends </thi", ("", "never ends </thi", [])),
        (f"<think>a</think>{RAIN}", ("", "a", [("rain", OSLO)])),
        ('<tool_call>{"name":"rain","arguments":{}}</tool_call>', ("", "", [("rain", "{}")])),
        (f"a {RAIN} b {RAIN}", ("a  b", "", [("rain", OSLO)] * 2)),
        (RAIN.replace("rain", "snow"), (RAIN.replace("rain", "snow"), "", [])),
        ("<tool_call>nonsense</tool_call>", ("<tool_call>nonsense</tool_call>", "", [])),
    ],
)
def test_replies_are_split_and_nothing_is_lost(text, expected):
    assert read(dialect("TAGGED"), text) == expected


def test_reasoning_that_the_prompt_opened_or_closed():
    learned = dialect("TAGGED")
    assert read(learned, "hm</think>Yes", prompt="assistant:<think>\n") == ("Yes", "hm", [])
    assert read(learned, "<think>a", prompt="assistant:<think></think>\n") == ("<think>a", "", [])
    continued = {"messages": [*HI, {"role": "assistant", "content": "<think>Let"}], "continue_final_message": True}
    assert read(learned, " me</think>Yes", **continued) == ("Yes", "me", [])
    verbatim = {"type": "regex", "regex": "(?s).*"}
    assert read(learned, "<think>a</think>\n\n\n b\n", response_format=verbatim) == ("\n b\n", "a", [])
    assert read(learned, RAIN, tool_choice="none") == (RAIN, "", [])


def test_a_response_template_is_used_where_the_tokenizer_has_one():
    learned, call = dialect("XML", templates.XML_RESPONSES), "<function=rain><p=city>7</p><p=days>2</p></function>"
    parsed = ("rain", '{"city": "7", "days": 2}')
    assert learned.calls.native and learned.calls.syntax is None
    assert read(learned, f"<think> hm </think>\nSure.\n{call}\n{call}") == ("Sure.", "hm", [parsed] * 2)
    assert read(learned, "hm</think>Yes", prompt="user:<function=a>assistant:<think>") == ("Yes", "hm", [])
    for reason in ("length", "stop"):
        assert read(learned, call[:-20], reason) == (call[:-20], "", [])

    learned = dialect("TAGGED", templates.TAGGED_RESPONSES)
    assert read(learned, f"<tool_call>{{oops</tool_call>{RAIN}") == ("<tool_call>{oops", "", [("rain", OSLO)])


def test_a_response_templates_delimiter_can_include_the_eos_token():
    calls = {"open_pattern": r'\{"name": "(?P<name>\w+)", "parameters": ', "close": "}</s>", "content": "json"}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    learned = dialect("BARE", {"start_anchor": "assistant:", "fields": {"tool_calls": calls, "content": {}}})
    assert read(learned, SYNTAXES["BARE"].write([("rain", OSLO)])) == ("", "", [("rain", OSLO)])
    assert read(learned, "No call.") == ("No call.", "", [])


def test_arguments_in_tags_are_learned_too():
    call = "<function=rain><p=city> 7\n</p><p=days>2</p></function>"
    parsed = [("rain", '{"city": " 7\\n", "days": 2}'), ("wind", "{}")]
    assert read(dialect("XML"), f"Sure.\n{call}\n<function=wind></function>") == ("Sure.", "", parsed)


def test_text_that_a_template_passes_through_is_not_taken_for_json_arguments():
    assert dialect("PYTHON").calls == (True, False, None, None)


def test_calls_that_could_not_be_read_or_enforced_are_refused():
    with pytest.raises(ApiError, match="--response-template"):
        read(dialect("PYTHON"), "")
    with pytest.raises(ApiError, match="Drop strict"):
        read(dialect("XML", templates.XML_RESPONSES), "", tools=[tool("rain", strict=True)])
    with pytest.raises(ApiError, match="same name"):
        read(dialect("TAGGED"), "", tools=TOOLS * 2)


@pytest.fixture(scope="module")
def speaking(llm):
    """The server for a template. It is kept until another is asked for."""
    current, original = {}, llm.tokenizer.chat_template

    def switch(name, responses=None):
        if (name, bool(responses)) not in current:
            for server in current.values():
                server.__exit__()
            current.clear()
            llm.tokenizer.chat_template = getattr(templates, name) if name else original
            llm.tokenizer.response_template = responses
            current[name, bool(responses)] = Running(Borrowed(llm))
        server = current[name, bool(responses)]
        server.llm.processor = None
        return server

    yield switch
    switch(None).__exit__()


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "XML", *SYNTAXES])
def test_forced_calls_follow_their_schema_with_random_weights(speaking, name):
    server = speaking(name)
    no_thinking = {str(server.llm.tokenizer.convert_tokens_to_ids("<think>")): -100}
    fields = {"tools": TOOLS, "seed": 0, "n": 2, "max_tokens": 300, "logit_bias": no_thinking}
    required = both_ways(server, **fields, tool_choice="required", parallel_tool_calls=False)
    named = server.chat(**fields, tool_choice={"type": "function", "function": {"name": "wind"}}).choices
    for content, _, [(called, arguments)], reason in required:
        assert (content, reason) == ("", "tool_calls") and called in ("rain", "wind")
        jsonschema.validate(json.loads(arguments), TOOLS[0]["function"]["parameters"])
    assert [call.function.name for choice in named for call in choice.message.tool_calls] == ["wind"] * 2
    assert named[0].message.content is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FENCED", "LISTED", "BARE", "TAGGED"])
def test_strict_tools_leave_the_choice_free_and_bind_the_arguments(speaking, name):
    server, syntax, strict = speaking(name), SYNTAXES[name], [tool("rain", strict=True)]
    calls = [("rain", OSLO)] * (1 + bool(syntax.between))
    server.say("ok " + syntax.write(calls))
    assert both_ways(server, tools=strict) == [("ok", "", calls, "tool_calls")]
    server.say("No call.")
    assert server.chat(tools=strict).choices[0].message.content == "No call."
    server.say(syntax.write([("rain", '{"city": 7}')]))
    assert server.chat(tools=TOOLS).choices[0].finish_reason == "tool_calls"
    with pytest.raises(openai.InternalServerError, match="ruled out every token"):
        server.chat(tools=strict)


def test_a_forced_call_is_bound_to_its_tool(speaking):
    server, wind = speaking("TAGGED"), {"type": "function", "function": {"name": "wind"}}
    server.say(RAIN)
    assert both_ways(server, tools=TOOLS, tool_choice="required") == [("", "", [("rain", OSLO)], "tool_calls")]
    with pytest.raises(openai.InternalServerError, match="ruled out every token"):
        server.chat(tools=TOOLS, tool_choice=wind)


def test_a_call_cut_off_by_max_tokens_is_the_same_streamed_or_not(speaking):
    server = speaking("TAGGED")
    server.say(RAIN)
    count = len(server.llm.tokenizer.encode(RAIN[: RAIN.index("slo")], add_special_tokens=False))
    assert both_ways(server, tools=TOOLS, max_tokens=count, n=2) == [("", "", [("rain", '{"city": "O')], "length")] * 2
    assert both_ways(server, tools=TOOLS, max_tokens=3)[0][1:] == ("", [], "length")
    server.say(f"{RAIN}\n{RAIN}")
    assert both_ways(server, tools=TOOLS, parallel_tool_calls=False) == [("", "", [("rain", OSLO)], "tool_calls")]


def test_the_clients_own_helpers_parse_calls_and_schemas(speaking):
    class Place(pydantic.BaseModel):
        city: str

    server = speaking("TAGGED")
    fields = {"model": NAME, "messages": HI, "response_format": Place}
    fields["tools"] = [openai.pydantic_function_tool(Place, name="rain")]
    server.say(RAIN)
    with server.client.chat.completions.stream(**fields) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Place(city="Oslo")
    server.say(f"<think>hm</think>\n\n{OSLO}")
    message = server.client.chat.completions.parse(**fields).choices[0].message
    assert (message.parsed, message.reasoning_content) == (Place(city="Oslo"), "hm")


def test_a_grammar_starts_after_the_reasoning(speaking):
    server, choice = speaking("TAGGED"), {"type": "choice", "choice": ["yes", "no"]}
    server.say("<think>hm</think>yes")
    with pytest.raises(openai.InternalServerError, match="ruled out every token"):
        server.chat(response_format=choice, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    server = speaking("THINKS_FIRST")
    server.say("any {text}\n</think>\n\nno")
    assert both_ways(server, response_format=choice) == [("no", "any {text}", [], "stop")]
    server.llm.processor = saying(server.llm.tokenizer.convert_tokens_to_ids([*"a</think>x"]))
    with pytest.raises(openai.InternalServerError, match="ruled out every token"):
        server.chat(response_format=choice, max_tokens=10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "responses", "call"),
    [
        (None, None, RAIN),
        ("FENCED", None, SYNTAXES["FENCED"].write([("rain", OSLO)])),
        ("XML", templates.XML_RESPONSES, "<function=rain><p=city>Oslo</p></function>"),
    ],
    ids=["a template without tools", "arguments as text", "a response template"],
)
def test_a_call_and_its_result_go_back_into_the_prompt(speaking, name, responses, call):
    server = speaking(name, responses)
    server.say(call)
    assert both_ways(server, tools=TOOLS) == [("", "", [("rain", OSLO)], "tool_calls")]
    message = server.chat(tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "drizzle"}
    server.chat([*HI, message, result], tools=TOOLS, max_tokens=1)
    prompt = server.llm.submitted[-1][0]["prompt"]
    assert prompt.index("How hard it blows.") < prompt.index(call) < prompt.index("drizzle")


_FIELDS = {
    "n": [2, 3],
    "temperature": [0, 0.5, 2, 1e6],
    "top_p": [0, 1e-9, 0.5],
    "top_k": [-1, 2, 10**9],
    "min_p": [0.5, 1],
    "min_tokens": [0, 5],
    "presence_penalty": [-2, 1000],
    "repetition_penalty": [1e-3, 1e3],
    "logit_bias": [{"2": 100}, {"2": -1e30}, {"320": 5, "321": 5}, {"322": 9}, {"335": 1e30}, {"200": 1e30}],
    "stop": ["e", ['"', " ", "\ufffd"]],
    "stop_token_ids": [list(range(60, 120))],
    "include_stop_str_in_output": [True],
    "ignore_eos": [True],
    "skip_special_tokens": [False],
    "truncate_prompt_tokens": [1, 9],
    "logprobs": [True],
    "continue_final_message": [True],
    "tools": [TOOLS, [tool("rain", strict=True)], [tool("rain", parameters=None)]] * 2,
    "tool_choice": ["none", "required"],
    "parallel_tool_calls": [True, False],
    "response_format": [
        {"type": "json_object"},
        {"type": "regex", "regex": ".{3}"},
        {"type": "choice", "choice": [""]},
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "responses"), [(None, None), ("LISTED", None), ("THINKS_FIRST", None), ("XML", templates.XML_RESPONSES)]
)
def test_any_mix_of_fields_is_refused_or_is_the_same_streamed_and_whole(speaking, name, responses):
    server, chance, answered = speaking(name, responses), random.Random(str(name)), 0
    for seed in range(40):
        fields = {key: chance.choice(values) for key, values in _FIELDS.items() if chance.random() < len(values) / 9}
        with contextlib.suppress(openai.BadRequestError):
            answered += bool(both_ways(server, max_tokens=12, seed=seed, extra_body=fields))
    assert answered > 15
    server.assert_drains()
