"""The `openai` backend: any server with OpenAI's completions API that takes token ids."""

import json
import resource
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from autodeploy.bench.backends.http import Client
from autodeploy.bench.options import translate
from autodeploy.bench.protocol import Chunk, Facts, Request, Setup
from autodeploy.errors import EngineError, OptionError


def parse_url(url: str | None) -> SplitResult:
    """The completions endpoint, from a server's address, its API's base or the endpoint itself."""
    if not url:
        raise OptionError("The openai backend needs --url, the address of the server to measure.")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.split() == [url]
    except ValueError:
        usable = False
    if not usable:
        raise OptionError(f"--url must have the form http://HOST:PORT or https://HOST/v1, not {url!r}.")
    if parts.username is not None:
        raise OptionError("--url must not hold a password, since it goes into the report. Use --api_key.")
    if (path := parts.path.rstrip("/") or "/v1").endswith("/chat/completions"):
        raise OptionError("The chat endpoint takes no token ids. End --url at /v1.")
    return parts._replace(path=path.removesuffix("/completions") + "/completions")


class OpenAiBackend:
    def __init__(self, setup: Setup) -> None:
        url, options = parse_url(setup.url), translate("openai", setup.options, ("extra_body", "tokenizer", "revision"))
        if not isinstance(extra := options.get("extra_body", {}), dict):
            raise OptionError(f"extra_body must be a section of request fields, not {extra!r:.60}.")
        if not (setup.api_key or "").isprintable():
            raise OptionError("--api_key holds a line break or another control character.")
        body = {
            "model": setup.model,
            "temperature": 0,
            "ignore_eos": True,
            "stop_token_ids": [setup.eos_id] if setup.eos_id >= 0 else None,
            "stream": setup.streaming,
            "stream_options": {"include_usage": True} if setup.streaming else None,
        }
        self._setup, self._body = setup, {key: value for key, value in (body | extra).items() if value is not None}
        self._client = Client(url, {"Authorization": f"Bearer {setup.api_key}"} if setup.api_key else {})
        self.facts = Facts(settings={"url": url._replace(query="").geturl(), "request": self._body})
        with suppress(ValueError, OSError):  # each request in flight has a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        body = self._body | {"prompt": request.input_ids, "max_tokens": request.output_tokens}
        reply, rest = Reply(self._setup.eos_id >= 0), b""
        async with aclosing(self._client.post(json.dumps(body, separators=(",", ":")).encode())) as parts:
            async for part in parts:
                rest += part
                if self._setup.streaming and not rest.startswith(b"{"):
                    *lines, rest = rest.split(b"\n")
                    yield reply.read([line[5:] for line in lines if line.startswith(b"data:")])
        if rest.strip():
            yield reply.read([rest.removeprefix(b"data:")])
        if not reply.has_choices:
            raise EngineError("The reply is empty.")
        if reply.usage is None and not self._setup.streaming:
            raise EngineError("The reply has no usage, so its tokens cannot be counted. Try --streaming.")

    def close(self) -> None:
        """The server is not ours, and the sockets close with the process."""


class Reply:
    """Counts a token for each event with text, until `usage` gives the true number."""

    def __init__(self, may_stop: bool) -> None:
        self._may_stop, self._count = may_stop, 0
        self.has_choices = False
        self.usage: dict[str, Any] | None = None

    def read(self, payloads: Sequence[bytes]) -> Chunk:
        before, text, stopped = self._count, "", False
        for event in _parse(payloads):
            if event.get("error") or event.get("object") == "error":
                raise EngineError(f"The server reported an error: {json.dumps(event.get('error') or event):.200}")
            for choice in event.get("choices") or ():
                piece = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
                self._count += len(choice.get("token_ids") or ()) or bool(piece)
                self.has_choices, text = True, text + piece
                stopped |= self._may_stop and choice.get("finish_reason") == "stop"
            if (usage := event.get("usage")) and isinstance(usage.get("completion_tokens"), int):
                self.usage, self._count = usage, usage["completion_tokens"]
        cached = ((self.usage or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
        return Chunk(self._count - before, (), text, cached, stopped)


def _parse(payloads: Sequence[bytes]) -> list[dict[str, Any]]:
    """In one call, because a reader that has fallen behind gets many events at once."""
    joined = b",".join(payload for payload in payloads if payload.strip() not in (b"", b"[DONE]"))
    with suppress(ValueError):
        events = json.loads(b"[" + joined + b"]")
        if all(isinstance(event, dict) for event in events):
            return events
    raise EngineError(f"The reply is not a JSON object: {joined[:80]!r}.")
