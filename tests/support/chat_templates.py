"""Chat templates that write tool calls in the ways that models do."""


def _template(calls, prompt_end="", preamble=""):
    return (
        preamble + "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{{ eos_token }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + prompt_end + "{% endif %}"
    )


_EACH = "{% for c in m.tool_calls %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_THINKS = "{% set marks = '<think></think>' %}"
_TAGGED = (
    _EACH + "{{ '' if loop.first else '\n' }}"
    '<tool_call>\n{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + "}\n</tool_call>{% endfor %}"
)

TAGGED = _template(_TAGGED, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", _THINKS)
THINKS_FIRST = _template(_TAGGED, "<think>\n", _THINKS)
BARE = _template(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call only.') }}{% endif %}"
    + (_EACH + '{"name": "' + _NAME + '", "parameters": ' + _ARGUMENTS + "}{% endfor %}")
)
LISTED = _template(
    "[CALLS] [" + _EACH + '{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + ', "id": "{{ c.id }}"}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]"
)
FENCED = _template(
    "<calls>" + _EACH + "<f>" + _NAME + "\n```json\n{{ c.function.arguments + '' }}\n```{% endfor %}</calls>"
)
XML = _template(
    _EACH + "<function=" + _NAME + ">{% for key, value in c.function.arguments | items %}"
    "<p={{ key }}>{{ value if value is string else value | tojson }}</p>{% endfor %}</function>{% endfor %}"
)
PYTHON = _template(
    _EACH + "call " + _NAME + "({% if c.function.arguments is string %}{{ c.function.arguments }}{% else %}"
    "{% for key, value in c.function.arguments | items %}{{ key }}={{ value }},{% endfor %}{% endif %}){% endfor %}"
)
XML_RESPONSES = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<function=(?P<name>\w+)>",
            "close": "</function>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>(?P<value>.*?)</p>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>"},
    },
}
TAGGED_RESPONSES = {
    "start_anchor": "assistant:",
    "fields": XML_RESPONSES["fields"]
    | {"tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}},
}


def tool(name, **fields):
    properties = {"city": {"type": "string", "maxLength": 16}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
    parameters = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


TOOLS = [tool("rain"), tool("wind", description="How hard it blows.")]
