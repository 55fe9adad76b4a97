"""`/v1/completions`."""

from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from autodeploy.errors import OptionError
from autodeploy.runtime.handle import RequestHandle
from autodeploy.runtime.outputs import CompletionOutput
from autodeploy.serve.bodies import documented, read_body
from autodeploy.serve.errors import ApiError
from autodeploy.serve.logprobs import Spellings, TextLogprobs
from autodeploy.serve.protocol import MAX_PROMPTS, CompletionRequest
from autodeploy.serve.reply import Generation, Names, Reply
from autodeploy.serve.sampling import guide, sampling_params
from autodeploy.serve.service import Service

_NAMES = Names("cmpl", "text_completion", "text_completion")
_DEFAULT_MAX_TOKENS = 16


def completions_router(service: Service, spellings: Spellings | None) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
    async def create_completion(request: Request) -> Response:
        body, size = await read_body(request, CompletionRequest)
        several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts: Any = body.prompt if several else [body.prompt]
        if len(prompts) > MAX_PROMPTS:
            raise ApiError(400, f"The request has {len(prompts):,} prompts. The limit is {MAX_PROMPTS:,}.", "prompt")
        generations, guided = _generate(service, spellings, body, prompts), guide(body.response_format) is not None
        return Reply(service, body, _NAMES, generations, num_prompts=len(prompts), body_bytes=size, has_grammar=guided)

    return router


def _generate(
    service: Service, spellings: Spellings | None, body: CompletionRequest, prompts: list[Any]
) -> Iterator[Generation]:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of must equal n: every output that is generated is returned.", "best_of")
    if body.echo and service.llm.encoder:
        raise ApiError(400, "This model's prompt goes to its encoder, so it cannot be echoed or scored.", "echo")
    if spellings is None and (body.echo or body.logprobs is not None or not body.return_token_ids):
        raise OptionError("This server has no tokenizer. Set return_token_ids, and neither echo nor logprobs.")
    own = {
        "guided_decoding": guide(body.response_format),
        "add_special_tokens": body.add_special_tokens is not False,
        "logprobs": body.logprobs,
        "prompt_logprobs": body.logprobs if body.echo else None,
    }
    if body.max_tokens == 0:  # the prompt is scored by the step that makes a first token
        own["max_tokens"] = 1
    params = sampling_params(body, service.defaults | {"max_tokens": _DEFAULT_MAX_TOKENS}, **own)
    for number, prompt in enumerate(prompts):
        try:
            handle = service.llm.generate_async(prompt, params, bool(body.stream))
        except OptionError as error:
            raise OptionError(f"Prompt {number}: {error}" if len(prompts) > 1 else str(error)) from None
        if not number and len(prompts) > 1:  # translates a schema once, rather than for each prompt
            params = params.checked(service.llm.vocab_size)
        echo = _echo(service, body, handle)
        indices = range(number * body.n, (number + 1) * body.n)
        yield Generation(handle, [TextChoice(index, body, spellings, handle, echo) for index in indices])


def _echo(service: Service, body: CompletionRequest, handle: RequestHandle) -> str | None:
    if not body.echo:
        return None
    if handle.prompt is not None and not body.truncate_prompt_tokens:
        return handle.prompt
    return service.llm.tokenizer.backend_tokenizer.decode(
        handle.prompt_token_ids, body.skip_special_tokens is not False
    )


class TextChoice:
    def __init__(
        self, index: int, body: CompletionRequest, spellings: Spellings | None, handle: RequestHandle, echo: str | None
    ) -> None:
        self._index, self._body, self._handle, self._echo = index, body, handle, echo
        self._logprobs = None
        if spellings and body.logprobs is not None:
            self._logprobs = TextLogprobs(spellings, handle.prompt_token_ids, body.skip_special_tokens is not False)
        self._ended = False
        self._num_characters = self.num_tokens = 0

    def update(self, output: CompletionOutput) -> dict[str, Any] | None:
        reason = output.finish_reason
        if self._ended or (reason is None and not output.token_ids_diff and self.num_tokens):
            return None
        tokens, entries, scored = output.token_ids_diff, output.logprobs_diff, None
        if not self.num_tokens:  # earlier results may have waited for the first of the `n` to score the prompt
            tokens, entries, scored = output.token_ids, output.logprobs, output.prompt_logprobs
        if not (tokens or reason) or (scored is not None and len(scored) < len(self._handle.prompt_token_ids)):
            return None
        text = output.text[self._num_characters :]
        if self._body.max_tokens == 0:
            text, tokens, reason = "", [], reason and "length"
        self.num_tokens += len(tokens)
        self._num_characters, self._ended = len(output.text), reason is not None
        choice = {"index": self._index, "text": (self._echo or "") + text, "logprobs": None, "finish_reason": reason}
        if self._logprobs and entries is not None:
            choice["logprobs"] = self._score(self._logprobs, scored, tokens, entries[: len(tokens)])
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
        self._echo = None
        return choice

    def _score(self, logprobs: TextLogprobs, scored: Any, tokens: list[int], entries: Any) -> dict[str, list[Any]]:
        if self._echo is None:
            return logprobs.extend(tokens, entries)
        prompt = logprobs.extend(self._handle.prompt_token_ids, scored, self._echo)
        logprobs.offset = len(self._echo)
        return {name: prompt[name] + values for name, values in logprobs.extend(tokens, entries).items()}
