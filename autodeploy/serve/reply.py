"""Runs one request's generations and sends them, streamed or whole. A whole reply is a stream of one update."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.runtime.handle import RequestHandle
from autodeploy.runtime.outputs import CompletionOutput, RequestOutput
from autodeploy.serve.encoding import LAST_EVENT, STREAM_HEADERS, event, json_response
from autodeploy.serve.protocol import GenerationRequest
from autodeploy.serve.service import Service

_QUICK_BODY_BYTES = 4096


class Choice(Protocol):
    num_tokens: int

    def update(self, output: CompletionOutput) -> dict[str, Any] | None:
        """What is new in `output`, as an item of `choices`."""


class Generation(NamedTuple):
    handle: RequestHandle
    choices: list[Choice]


class Names(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


class Reply(Response):
    """`generations` is lazy: taking one submits it. Whatever happens, none outlives the reply."""

    def __init__(
        self,
        service: Service,
        body: GenerationRequest,
        names: Names,
        generations: Iterable[Generation],
        *,
        num_prompts: int = 1,
        body_bytes: int,
        has_grammar: bool,
    ) -> None:
        super().__init__()
        self._service, self._body, self._lazy, self._sequences = service, body, generations, num_prompts * body.n
        self._slow_to_submit = has_grammar or body_bytes > _QUICK_BODY_BYTES
        self._generations: list[Generation] = []
        self._cached_tokens = 0
        self._client_left = False
        self._started_s = time.monotonic()
        self._head = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "object": names.chunk if body.stream else names.whole,
            "created": int(time.time()),
            "model": service.settings.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.require_model(self._body.model)
        with self._service.admit(self._sequences):
            watcher = None
            try:
                await asyncio.to_thread(self._submit) if self._slow_to_submit else self._submit()
                watcher = asyncio.create_task(self._watch(receive))
                if self._body.stream:
                    await self._stream(send)
                elif response := await self._whole():
                    await response(scope, receive, send)
            except Exception as error:
                raise self._service.explained(error) from None
            finally:
                self._abort()
                if watcher:
                    watcher.cancel()

    def _submit(self) -> None:
        for generation in self._lazy:
            self._generations.append(generation)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._abort()

    def _abort(self) -> None:
        for generation in self._generations:
            generation.handle.abort()

    async def _whole(self) -> Response | None:
        results = [self._finished(await generation.handle) for generation in self._generations]
        if self._client_left:
            return None

        def build() -> Response:
            pairs = zip(self._generations, results, strict=True)
            choices = [update for generation, result in pairs for update in _updates(generation, result)]
            return json_response(self._head | {"choices": choices, "usage": self._usage()})

        first = results[0].outputs[0]
        return build() if first.logprobs is None else await asyncio.to_thread(build)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        relays = [asyncio.create_task(self._relay(generation, send)) for generation in self._generations]
        try:
            await asyncio.gather(*relays)
            wanted = self._body.stream_options and self._body.stream_options.include_usage
            ending = event(self._head | {"choices": [], "usage": self._usage()}) if wanted else b""
        except Exception as error:
            ending = event(self._service.explained(error).body)
        finally:
            for task in relays:
                task.cancel()
        await send({"type": "http.response.body", "body": ending + LAST_EVENT})

    async def _relay(self, generation: Generation, send: Send) -> None:
        """`send` waits for a slow reader. Meanwhile the engine runs on, and the next event has all that it made."""
        metrics, first_s = self._service.metrics, None
        async for result in generation.handle:
            if first_s is None and not self._client_left:
                metrics.first_token.observe((first_s := time.monotonic()) - self._started_s)
            if result.finished:
                self._finished(result)
                if first_s and (count := max(len(output.token_ids) for output in result.outputs)) > 1:
                    metrics.output_token.observe((time.monotonic() - first_s) / (count - 1))
            if data := b"".join([event(self._head | {"choices": [one]}) for one in _updates(generation, result)]):
                await send({"type": "http.response.body", "body": data, "more_body": True})

    def _finished(self, result: RequestOutput) -> RequestOutput:
        self._cached_tokens += result.cached_tokens
        self._service.metrics.request.observe(time.monotonic() - self._started_s)
        for output in result.outputs:
            self._service.metrics.finished.labels(output.finish_reason).inc()
        return result

    def _usage(self) -> dict[str, Any]:
        handles = (generation.handle for generation in self._generations)
        prompt = sum(len(handle.prompt_token_ids) + len(handle.encoder_prompt_token_ids or ()) for handle in handles)
        output = sum(choice.num_tokens for generation in self._generations for choice in generation.choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._cached_tokens}}


def _updates(generation: Generation, result: RequestOutput) -> list[dict[str, Any]]:
    pairs = zip(generation.choices, result.outputs, strict=True)
    return [update for choice, output in pairs if (update := choice.update(output))]
