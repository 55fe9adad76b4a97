"""`autodeploy serve MODEL`."""

import functools
import os
import signal
from pathlib import Path
from typing import Annotated, Any

from autodeploy.cli.engine_flags import Model, flag, with_engine_flags
from autodeploy.extras import require_extra
from autodeploy.serve.port import reserve_port
from autodeploy.serve.settings import Settings

_KEY_VARIABLE = "AUTODEPLOY_API_KEY"
_audio = functools.partial(flag, rich_help_panel="Speech models")


@with_engine_flags
def serve(
    model: Model,
    *,
    host: Annotated[str, flag("host", "The address to listen on. 0.0.0.0: every interface.")] = Settings.host,
    port: Annotated[int, flag("port", "0: any free one.")] = Settings.port,
    api_key: Annotated[
        str | None, flag("api_key", f"Guards all routes but /health. Default: ${_KEY_VARIABLE}.")
    ] = None,
    served_model_name: Annotated[
        str | None, flag("served_model_name", "What requests call it. Default: MODEL.")
    ] = None,
    chat_template: Annotated[Path | None, flag("chat_template", "A Jinja file, in place of the tokenizer's.")] = None,
    response_template: Annotated[
        Path | None, flag("response_template", "A JSON file that tells transformers how to parse replies.")
    ] = None,
    max_queue: Annotated[int, flag("max_queue", "The most sequences that wait. More get a 429.")] = Settings.max_queue,
    max_body_bytes: Annotated[int, flag("max_body_bytes", "A larger request gets a 413.")] = Settings.max_body_bytes,
    drain_timeout: Annotated[
        float, flag("drain_timeout", "Seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ] = Settings.drain_timeout_s,
    access_log: Annotated[bool, flag("access_log", "Log each request's route, status and time.")] = False,
    max_audio_bytes: Annotated[
        int, _audio("max_audio_bytes", "A larger upload gets a 413.")
    ] = Settings.max_audio_bytes,
    max_audio_seconds: Annotated[
        float, _audio("max_audio_seconds", "Of an upload or a live stream.")
    ] = Settings.max_audio_s,
    max_audio_clients: Annotated[
        int, _audio("max_audio_clients", "Uploads and live streams at once.")
    ] = Settings.max_audio_clients,
    idle_timeout: Annotated[
        float, _audio("idle_timeout", "Seconds that either may send nothing.")
    ] = Settings.idle_timeout_s,
    allow_origin: Annotated[
        list[str] | None, _audio("allow_origin", "A web page's origin that may send audio.")
    ] = None,
    options: dict[str, Any],
) -> None:
    """Compile a model, then serve it with OpenAI's API."""
    require_extra("serve", "The server", "fastapi", "uvicorn", "httptools", "prometheus_client", "llguidance")
    # Not typer's envvar, which takes an empty key for none and would leave the server open.
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    name = model if served_model_name is None else served_model_name
    audio = (max_audio_bytes, max_audio_seconds, max_audio_clients, idle_timeout, tuple(allow_origin or ()))
    settings = Settings(name, host, port, key, max_body_bytes, max_queue, drain_timeout, access_log, *audio)
    if _is_worker():  # it ends with rank 0, which needs it in order to drain when torchrun signals both
        port = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    with reserve_port(host, port) as listener:
        from autodeploy.serve.launch import launch

        launch(model, options, settings, listener, chat_template, response_template)


def _is_worker() -> bool:
    """Under torchrun every rank runs this command, but only rank 0 comes back from `LLM` to listen."""
    if os.environ.get("RANK", "0") == "0":
        return False
    from autodeploy.distributed.torchrun import is_launched

    return is_launched()
