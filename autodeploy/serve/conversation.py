"""From a chat request to a prompt."""

import json
from contextlib import suppress
from typing import Any

from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import ChatRequest, Message, Tool
from autodeploy.serve.syntax import COMMON_SYNTAX

_EXAMPLE = COMMON_SYNTAX.write([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
_OFFER = "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}"


def described(tools: list[Tool]) -> list[dict[str, Any]]:
    """As templates take them. Many fail on a tool with no description or parameters."""
    blank = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    functions = (tool.function.model_dump(exclude_none=True, exclude={"strict"}) for tool in tools)
    return [{"type": "function", "function": blank | function} for function in functions]


def template_arguments(
    dialect: Dialect, body: ChatRequest, tools: list[Tool]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the options for `LLM.chat_prompt`."""
    options = dict(body.chat_template_kwargs or {})
    if body.reasoning_effort is not None:
        options["reasoning_effort"] = body.reasoning_effort
    for name in options:
        if name not in dialect.options:
            param = "reasoning_effort" if name == "reasoning_effort" else "chat_template_kwargs"
            raise ApiError(400, f"This model's chat template has no option {name!r:.80}.", param)
    options |= body.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
    messages = [_plain(dialect, message) for message in body.messages]
    if not dialect.calls.native:
        return _with_tools_as_text(messages, tools), options
    for message in messages:
        if message.get("tool_calls") and dialect.calls.argument_text:
            message["content"] = message["content"] or None
        elif calls := message.get("tool_calls"):
            for function in (call["function"] for call in calls):
                with suppress(ValueError, RecursionError):  # a call that was cut off stays text
                    function["arguments"] = json.loads(function["arguments"] or "{}")
    return messages, options | ({"tools": described(tools)} if tools else {})


def _plain(dialect: Dialect, message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", "messages")
    plain = message.model_dump(exclude_none=True)
    if unsupported := plain.keys() & {"function_call", "audio"}:
        raise ApiError(400, f"A message's {min(unsupported)} is not supported. Use content or tool_calls.", "messages")
    parts = message.content or message.refusal or ""
    plain["content"] = parts if isinstance(parts, str) else "".join(part.text for part in parts)
    if message.role == "developer" and not dialect.knows_developer:
        plain["role"] = "system"
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [{"type": "function"} | call for call in calls]
    return plain


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[Tool]) -> list[dict[str, Any]]:
    """For a template that would drop tools, calls and results. It adds no role, since a template may refuse one."""
    written: list[dict[str, Any]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if calls := message.pop("tool_calls", None):
            text = COMMON_SYNTAX.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message["content"] = f"{message['content']}\n{text}".lstrip()
        if message["role"] != "tool":
            written.append(message)
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if previous and previous["role"] == "tool":
            written[-1]["content"] += f"\n{result}"
        else:
            written.append({"role": "user", "content": result})
    if tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described(tools))
        written[0]["content"] = f"{_OFFER.format(tools=lines, example=_EXAMPLE)}\n\n{written[0]['content']}"
    return written
