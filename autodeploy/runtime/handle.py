"""The caller's side of a request: waiting, streaming and cancelling, from any thread or event loop."""

import asyncio
import functools
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from autodeploy.errors import EngineError
from autodeploy.runtime.outputs import CompletionOutput, RequestOutput
from autodeploy.runtime.request import Completion, Request
from autodeploy.runtime.text import Text


def wake(requests: Iterable[Request]) -> None:
    """Wake whoever waits on `requests`, with one call into each event loop."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for request in requests:
        for waiter in request.waiters[:]:
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                futures.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, batch in futures.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, batch)


def _resolve(futures: list["asyncio.Future[None]"]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class RequestHandle:
    """A submitted request. Dropping the last reference to it cancels the request."""

    def __init__(self, request: Request, prompt: str | None, cancel: Callable[[Request], None], owner: Any) -> None:
        self._request, self._cancel = request, cancel
        self._owner = owner  # the engine must outlive its handles
        self._lock = threading.RLock()
        self._texts: dict[int, tuple[Text | None, bool]] = {}
        self._streamed = [(0, 0, False)] * request.params.n  # tokens, characters, and whether it had ended
        self._idle: dict[int, tuple[Any, CompletionOutput]] = {}  # outputs with nothing new, and the state they show
        self._stream_ended = False
        self._prompt_ids: list[int] | None = None
        self.request_id = request.id
        self.prompt = prompt

    def __del__(self) -> None:
        self.abort()

    def __repr__(self) -> str:
        return f"RequestHandle(request_id={self.request_id}, finished={self.finished})"

    @property
    def finished(self) -> bool:
        return self._request.done

    @property
    def prompt_token_ids(self) -> list[int]:
        if self._prompt_ids is None:
            self._prompt_ids = self._request.prompt.tolist()
        return self._prompt_ids

    @functools.cached_property
    def encoder_prompt_token_ids(self) -> list[int] | None:
        source = self._request.source
        return source.data.tolist() if source and isinstance(source.data, np.ndarray) else None

    @property
    def outputs(self) -> list[CompletionOutput]:
        """What has been delivered so far."""
        return self._snapshot().outputs

    def abort(self) -> None:
        """Cancel the request. It then finishes with the reason "cancelled", unless it had finished already."""
        if not self._request.done:
            self._cancel(self._request)

    def aborted(self) -> bool:
        return any(completion.finish_reason == "cancelled" for completion in self._request.completions)

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The finished result. After `timeout` seconds, raises `TimeoutError` and leaves the request running."""
        self._wait(lambda: self._request.done, timeout)
        return self._snapshot()

    async def aresult(self) -> RequestOutput:
        await self._await(lambda: self._request.done)
        return self._snapshot()

    def __await__(self) -> Any:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[RequestOutput]:
        return self

    def __next__(self) -> RequestOutput:
        """All that has arrived since the last result. The final result, and no other, has `finished` set."""
        self._wait(self._has_news, None)
        if (result := self._take()) is None:
            raise StopIteration
        return result

    def __aiter__(self) -> AsyncIterator[RequestOutput]:
        return self

    async def __anext__(self) -> RequestOutput:
        await self._await(self._has_news)
        if (result := self._take()) is None:
            raise StopAsyncIteration
        return result

    def _has_news(self) -> bool:
        request = self._request
        if request.streaming:
            for completion, (tokens, _, ended) in zip(request.completions, self._streamed):  # noqa: B905 (hot)
                if len(completion.tokens) > tokens or (completion.finish_reason and not ended):
                    return True
        return request.done

    # A waiter looks at the request again once it is listed: a change just before that woke nobody.

    def _wait(self, ready: Callable[[], bool], timeout_s: float | None) -> None:
        deadline, waiters = None if timeout_s is None else time.monotonic() + timeout_s, self._request.waiters
        while not ready():
            left = None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            waiters.append(event := threading.Event())
            try:
                if not ready() and not event.wait(left):
                    raise TimeoutError(f"Request {self.request_id} is still running after {timeout_s} s.")
            finally:
                waiters.remove(event)

    async def _await(self, ready: Callable[[], bool]) -> None:
        waiters = self._request.waiters
        while not ready():
            waiters.append(future := asyncio.get_running_loop().create_future())
            try:
                if not ready():
                    await future
            finally:
                waiters.remove(future)

    def _take(self) -> RequestOutput | None:
        """The stream's next result, or None after its last."""
        with self._lock:
            if self._stream_ended:
                return None
            try:
                result = self._snapshot()
            except EngineError:
                self._stream_ended = True
                raise
            for output in result.outputs:
                count = self._streamed[output.index][0] + len(output.token_ids_diff)
                self._streamed[output.index] = count, len(output.text), bool(output.finish_reason)
            self._stream_ended = result.finished
            return result

    def _snapshot(self) -> RequestOutput:
        request = self._request
        with self._lock:
            outputs = [self._output(completion) for completion in request.completions if request.error is None]
        if request.error is not None:  # read last, or a failure could pass for a cancel
            raise EngineError(str(request.error)) from request.error.__cause__
        finished = outputs[-1].finish_reason is not None and all(output.finish_reason for output in outputs)
        rest = (request.cached_tokens or 0, self.encoder_prompt_token_ids if request.source else None)
        return RequestOutput(request.id, self.prompt, self.prompt_token_ids, outputs, finished, *rest)

    def _output(self, completion: Completion) -> CompletionOutput:
        request, index, reason = self._request, completion.index, completion.finish_reason
        count, scored = len(completion.tokens), len(request.prompt_logprobs)  # after `reason`, which no token follows
        if (idle := self._idle.get(index)) and idle[0] == (count, scored, reason):  # most of a large `n`
            return idle[1]
        text = "" if request.tokenizer is None else self._text(completion, count, reason is not None)
        before, text_before, _ = self._streamed[index]
        has_logprobs = request.params.logprobs is not None
        tokens: Any = (completion.tokens, count)
        logprobs: Any = (completion.logprobs, count) if has_logprobs else None
        prompt_logprobs: Any = None if request.params.prompt_logprobs is None else (request.prompt_logprobs, scored)
        whole = (index, text, tokens, reason, reason and completion.stop_reason, logprobs, prompt_logprobs)
        new = (completion.tokens[before:count], completion.logprobs[before:count] if has_logprobs else None)
        output = CompletionOutput(*whole, text[text_before:], *new)
        if count == before and not output.text_diff:
            self._idle[index] = (count, scored, reason), output
        return output

    def _text(self, completion: Completion, count: int, last: bool) -> str:
        if self._request.params.stop:
            return completion.text.visible if completion.text else ""
        text, closed = self._texts.get(completion.index) or (self._request.new_text(), False)
        if text is not None and not closed:
            end = count - bool(count and not self._request.is_text(completion.tokens[count - 1]))
            text.feed(completion.tokens[text.num_tokens : end], last)
        self._texts[completion.index] = text, last
        return text.visible if text else ""
