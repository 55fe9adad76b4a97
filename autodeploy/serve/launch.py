"""From a model's name to a running server."""

import dataclasses
import gc
import ipaddress
import json
import logging
import os
import resource
import shlex
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from autodeploy.errors import OptionError, first_line
from autodeploy.extras import require_extra
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.tokenizer import render_chat
from autodeploy.llm import LLM
from autodeploy.progress import Phases
from autodeploy.runtime.guided import GuidedDecodingParams
from autodeploy.runtime.params import SamplingParams
from autodeploy.serve.app import create_app
from autodeploy.serve.errors import log
from autodeploy.serve.sampling import read_defaults
from autodeploy.serve.server import Server
from autodeploy.serve.service import Service
from autodeploy.serve.settings import Settings
from autodeploy.weights.checkpoint import read_json

# The engine's thread gives up the GIL a dozen times a step. By default, a busy event loop would keep it 5 ms each time.
_SWITCH_INTERVAL_S = 1e-4
_GC_THRESHOLD = 50_000


def launch(
    model: str,
    options: dict[str, Any],
    settings: Settings,
    listener: socket.socket,
    chat_template: Path | None = None,
    response_template: Path | None = None,
) -> None:
    """Serve until a signal. It takes the process for its own: its log, its collector and its limits."""
    templates = _read_templates(chat_template, response_template)
    folder = find_model(model, options.get("revision"), weights=False)
    defaults = read_defaults(folder)
    if "num_mel_bins" in read_json(folder / "config.json"):
        require_extra("audio", "Serving a speech model", "av")
        require_extra("serve", "Serving a speech model", "python_multipart", "websockets")
    with LLM(model, **options) as llm:
        with Phases(llm.options.verbose)("Warm up the server"):
            _install(llm.tokenizer, templates)
            service = Service(llm, settings, defaults)
            app = create_app(service)
            _warm_up_speech(llm) if service.takes_audio else _warm_up(llm, defaults)
        _tune_process()
        Server(app, service, lambda: print(_greeting(service, listener), flush=True)).serve_on(listener)


def _read_templates(chat: Path | None, response: Path | None) -> dict[str, Any]:
    templates: dict[str, Any] = {}
    for name, path, parse in (("chat_template", chat, str), ("response_template", response, json.loads)):
        try:
            templates |= {name: parse(path.read_text("utf-8-sig"))} if path else {}  # type: ignore[operator]
        except (OSError, ValueError) as error:
            raise OptionError(f"Cannot read {path}: {first_line(error)}") from None
    return templates


def _install(tokenizer: Any, templates: dict[str, Any]) -> None:
    if templates and tokenizer is None:
        raise OptionError("A template needs a tokenizer, and this model has none. Give one with --tokenizer.")
    for name, template in templates.items():
        setattr(tokenizer, name, template)
    if "chat_template" in templates:
        render_chat(tokenizer, [{"role": "user", "content": "Hi"}])
    if getattr(tokenizer, "response_template", None) is not None:
        try:
            tokenizer.get_response_parser(prefix="")
        except (ValueError, TypeError) as error:
            raise OptionError(f"The response template is invalid: {first_line(error)}") from None


def _warm_up(llm: LLM, defaults: dict[str, Any]) -> None:
    """Build what a first request would have to: the sampler's stages, and the vocabulary for grammars."""
    kinds: list[dict[str, Any]] = [{"temperature": 0}, {"temperature": 1} | defaults, {"logprobs": 1}]
    llm.generate(
        [[0]] * len(kinds),
        [dataclasses.replace(SamplingParams(**kind), max_tokens=1) for kind in kinds],
        use_tqdm=False,
    )
    with suppress(OptionError):  # a request that needs a grammar is told why the model cannot have one
        guided = SamplingParams(max_tokens=1, guided_decoding=GuidedDecodingParams(json_object=True))
        llm.generate([0], guided, use_tqdm=False)


def _warm_up_speech(llm: LLM) -> None:
    """Also refuses, before it listens, a model that cannot transcribe."""
    noise = np.random.default_rng(0).normal(0, 0.1, 8000)
    llm.transcribe((noise, 8000), max_tokens=4, no_speech_threshold=None)
    with suppress(OptionError):  # the first use of a name loads a table
        llm.transcribe((noise[:0], 8000), "English")


def _tune_process() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with suppress(ValueError, OSError):  # each client has a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.collect()
    gc.freeze()  # a full collection would walk all of torch and transformers, and stall every stream
    gc.set_threshold(_GC_THRESHOLD)


def _greeting(service: Service, listener: socket.socket) -> str:
    settings, tokenizer, (host, port) = service.settings, service.llm.tokenizer, listener.getsockname()[:2]
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}/v1"
    body: dict[str, Any] = {"prompt": [0], "return_token_ids": True} if tokenizer is None else {"prompt": "Once upon a"}
    if chats := bool(getattr(tokenizer, "chat_template", None)):
        body = {"messages": [{"role": "user", "content": "Hi"}]}
    data = shlex.quote(json.dumps({"model": settings.name, **body, "max_tokens": 32}))
    key = ' -H "Authorization: Bearer $AUTODEPLOY_API_KEY"' if settings.api_key else ""
    lines = [
        f"{settings.name} is ready at {url}",
        f"  curl {url}{'/chat' * chats}/completions -H 'Content-Type: application/json'{key} -d {data}",
    ]
    if service.takes_audio:
        lines[1:] = [
            f"  curl {url}/audio/transcriptions{key} -F file=@speech.wav",
            f"  Live audio, in WhisperLive's protocol: ws{url.removeprefix('http').removesuffix('/v1')}",
        ]
    if settings.api_key and os.environ.get("AUTODEPLOY_API_KEY") != settings.api_key:
        lines.append("  Set AUTODEPLOY_API_KEY to the key first.")
    if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
        lines.append(f"Anyone who can reach {host}, port {port}, can use it. --api-key sets a key.")
    return "\n".join(lines)
