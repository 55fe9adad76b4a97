"""`/v1/chat/completions`."""

import secrets
import string
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from autodeploy.prompts import require_plausible_length
from autodeploy.runtime.outputs import CompletionOutput
from autodeploy.serve.bodies import documented, read_body
from autodeploy.serve.conversation import template_arguments
from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import ApiError
from autodeploy.serve.logprobs import Spellings, chat_logprobs
from autodeploy.serve.plan import Plan
from autodeploy.serve.protocol import ChatRequest
from autodeploy.serve.readers import Piece, Reader
from autodeploy.serve.reply import Generation, Names, Reply
from autodeploy.serve.sampling import sampling_params
from autodeploy.serve.service import Service

_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")
_ID_LENGTH = 9  # some templates take no other id than nine letters and digits


def chat_router(service: Service, spellings: Spellings | None, dialect: Dialect | None) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest))
    async def create_chat_completion(request: Request) -> Response:
        body, size = await read_body(request, ChatRequest)
        if dialect is None or spellings is None:
            message = "This model has no chat template. Use /v1/completions, or start the server with --chat-template."
            raise ApiError(400, message, "messages")
        plan = Plan(dialect, body)
        generations = _generate(service, spellings, dialect, body, plan)
        return Reply(service, body, _NAMES, generations, body_bytes=size, has_grammar=plan.has_grammar)

    return router


def _generate(
    service: Service, spellings: Spellings, dialect: Dialect, body: ChatRequest, plan: Plan
) -> Iterator[Generation]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    if body.max_completion_tokens and body.max_tokens not in (None, body.max_completion_tokens):
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Set only one of them.", "max_tokens")
    messages, options = template_arguments(dialect, body, plan.tools)
    length = service.llm.options.max_seq_len or 0
    characters = sum(len(message["content"] or "") for message in messages)
    require_plausible_length(characters, length, bool(body.truncate_prompt_tokens))
    prompt = service.llm.chat_prompt(messages, **options)
    own = {
        "guided_decoding": plan.grammar(prompt["prompt"]),
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
    }
    if body.max_completion_tokens:
        own["max_tokens"] = body.max_completion_tokens
    if plan.needs_special_tokens:
        own["skip_special_tokens"] = False
    most = service.defaults.get("max_tokens")  # asking for more than fits can be an error, and the client did not ask
    fits = most is not None and len(prompt["prompt_token_ids"][-(body.truncate_prompt_tokens or 0) :]) + most <= length
    params = sampling_params(body, service.defaults | {"max_tokens": most if fits else None}, **own)
    choices = [ChatChoice(index, body, spellings, plan, plan.reader(prompt["prompt"])) for index in range(body.n)]
    yield Generation(service.llm.generate_async(prompt, params, bool(body.stream)), [*choices])


class ChatChoice:
    def __init__(self, index: int, body: ChatRequest, spellings: Spellings, plan: Plan, reader: Reader) -> None:
        self._index, self._body, self._spellings, self._reader = index, body, spellings, reader
        self._most_calls = 1 if plan.one_call else float("inf")
        self._begun = self._ended = False
        self._num_calls = self.num_tokens = 0

    def update(self, output: CompletionOutput) -> dict[str, Any] | None:
        body, tokens, reason = self._body, output.token_ids_diff, output.finish_reason
        if self._ended or (reason is None and not tokens and not output.text_diff):
            return None
        self.num_tokens, self._ended = self.num_tokens + len(tokens), reason is not None
        ended_itself = reason == "stop" and output.stop_reason is None and not body.include_stop_str_in_output
        eos = self._spellings.of(output.token_ids[-1])[0] if ended_itself else ""
        delta = self._delta(self._reader.read(output.text_diff, reason, eos))
        if self._begun and not (delta or reason or body.logprobs or body.return_token_ids):
            return None
        if not self._begun:
            self._begun, only_calls = True, not body.stream and "tool_calls" in delta
            delta = {"role": "assistant", "content": None if only_calls else ""} | delta
        called = reason == "stop" and self._num_calls and not self._reader.in_call
        choice: dict[str, Any] = {
            "index": self._index,
            "delta" if body.stream else "message": delta,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else reason,
        }
        if output.logprobs_diff is not None:
            choice["logprobs"] = chat_logprobs(self._spellings, output.logprobs_diff, body.top_logprobs or 0)
        if body.return_token_ids:
            choice["token_ids"] = tokens
        return choice

    def _delta(self, pieces: list[Piece]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for kind, text in pieces:
            self._num_calls += kind == "name"
            if kind not in ("name", "arguments"):
                delta[kind] = delta.get(kind, "") + text
            elif self._num_calls <= self._most_calls:
                self._add_to_call(delta.setdefault("tool_calls", []), kind == "name", text)
        return delta

    def _add_to_call(self, calls: list[dict[str, Any]], is_name: bool, text: str) -> None:
        place = {"index": self._num_calls - 1} if self._body.stream else {}
        if is_name:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
            calls.append({**place, "id": call_id, "type": "function", "function": {"name": text, "arguments": ""}})
        elif calls:
            calls[-1]["function"]["arguments"] += text
        else:
            calls.append({**place, "function": {"arguments": text}})
