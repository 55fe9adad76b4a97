"""The requests that the server takes. A field that is not here is refused, and a null is the same as no field."""

import functools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from autodeploy.errors import unknown_name

MAX_N = 128
MAX_MESSAGES = 8192
MAX_PROMPTS = 2048
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
_CONVERSATION = [{"role": "user", "content": "Name a river."}]

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Schema = dict[str, Any]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_and_not_null(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if cls.model_config["extra"] == "forbid" and (unknown := given.keys() - _names(cls)):
            raise unknown_name("or unsupported field", min(unknown)[:80], _names(cls))
        return given


@functools.cache
def _names(kind: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


class OpenFields(Fields):
    """Part of a conversation. Clients send back what they were given, and templates read keys of their own."""

    model_config = ConfigDict(extra="allow")


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema_: Schema = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "regex", "choice"]
    json_schema: JsonSchema | None = None
    regex: str | None = None
    choice: Items[str] | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> "ResponseFormat":
        for name in ("json_schema", "regex", "choice"):
            if (getattr(self, name) is None) == (self.type == name):
                raise ValueError(f"The type {name!r} and the field {name!r} go together.")
        return self


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None
    include_obfuscation: Literal[False] | None = None


class GenerationRequest(Fields):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    user: str | None = None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[str | Items[int] | Items[str] | Items[Items[int]], Field(examples=["Once upon a"])]
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None


class TextPart(OpenFields):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_is_text(cls, data: Any) -> Any:
        refuses = isinstance(data, dict) and data.get("type") == "refusal"
        return {"type": "text", "text": data.get("refusal")} if refuses else data


class FunctionCall(OpenFields):
    name: str
    arguments: str


class ToolCall(OpenFields):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(OpenFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | str | None = None
    refusal: str | None = None
    tool_calls: Items[ToolCall] | None = None


class Function(Fields):
    name: Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES, examples=[_CONVERSATION])]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    # These ask nothing of the reply.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] | None = None
    service_tier: Literal["auto", "default"] | None = None
    modalities: Items[Literal["text"]] | None = None
