"""A model for Triton Inference Server's Python backend, in decoupled mode. Only that server can import this module.

A model's `model.py` is one line: `from autodeploy.triton_backend import TritonPythonModel`.
"""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as backend

from autodeploy import LLM, GuidedDecodingParams, SamplingParams
from autodeploy.cli.engine_flags import read_config
from autodeploy.errors import EngineError, OptionError, first_line, unknown_name
from autodeploy.validation import require_known

_INPUTS = {
    "text_input": "TYPE_STRING",
    "sampling_parameters": "TYPE_STRING",
    "audio": "TYPE_STRING",
    "samples": "TYPE_FP32",
    "transcription_parameters": "TYPE_STRING",
    "stream": "TYPE_BOOL",
}
_OUTPUTS = ("text_output", "finish_reason", "details")
_MAX_REQUESTS = 4096
_MAX_AUDIO_S = 4 * 3600
_POLL_S = 0.05  # the server has no callback for a cancellation
_Outputs = dict[str, list[str]]


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        for name, kind in _INPUTS.items():
            config.add_input(
                {"name": name, "data_type": kind, "dims": [-1 if name == "samples" else 1], "optional": True}
            )
        for name in _OUTPUTS:
            config.add_output({"name": name, "data_type": "TYPE_STRING", "dims": [-1]})
        config.set_max_batch_size(0)  # the engine batches
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, arguments: dict[str, str]) -> None:
        if backend.Tensor.from_dlpack("probe", torch.arange(2)).as_numpy().tolist() != [0, 1]:
            raise OptionError(f"This Triton server garbles tensors under NumPy {np.__version__}. Install 'numpy<2'.")
        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        if parameters.keys() != {"model"}:
            raise OptionError("config.pbtxt needs one parameter, 'model'. LLM's options go in options.yaml beside it.")
        path = Path(arguments["model_repository"]) / "options.yaml"
        options = read_config(path) if path.exists() else {}
        if arguments["model_instance_kind"] == "GPU":
            options.setdefault("device", f"cuda:{arguments['model_instance_device_id']}")
        self._llm = LLM(parameters["model"]["string_value"], **options)
        self._answers: set[Future[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="autodeploy-triton", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        """Returns at once, so that the next requests can join the batch."""
        for request in requests:
            given = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            answer = self._answer(given, _Channel(request), len(self._answers) < _MAX_REQUESTS)
            self._answers.add(future := asyncio.run_coroutine_threadsafe(answer, self._loop))
            future.add_done_callback(self._answers.discard)

    def is_ready(self) -> bool:
        try:
            self._llm.check_health()
        except EngineError:
            return False
        return True

    def finalize(self) -> None:
        self._llm.shutdown()
        wait(self._answers.copy(), timeout=30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _answer(self, given: dict[str, Any], channel: "_Channel", has_room: bool) -> None:
        """Exactly one response has the final flag, whatever happens."""
        handle = watcher = None
        try:
            if not has_room:
                raise _Refusal(backend.TritonError.UNAVAILABLE, f"The model holds {_MAX_REQUESTS:,} requests already.")
            handle, describe = await asyncio.to_thread(self._submit, given)
            watcher = asyncio.create_task(channel.abort_when_cancelled(handle))
            async for result in handle:
                if watcher.done():
                    raise _Refusal(backend.TritonError.CANCELLED, "The request was cancelled.")
                outputs = describe(result)
                if not result.finished and any(outputs["text_output"]):
                    channel.send(_response(outputs))
            last = _response(outputs)
        except Exception as error:
            code = backend.TritonError.INVALID_ARG if isinstance(error, OptionError) else backend.TritonError.INTERNAL
            code, message = error.args if isinstance(error, _Refusal) else (code, first_line(error))
            last = backend.InferenceResponse([], backend.TritonError(message.encode(errors="replace").decode(), code))
        finally:
            if handle and watcher:
                handle.abort()
                watcher.cancel()
        channel.end(last)

    def _submit(self, given: dict[str, Any]) -> tuple[Any, Callable[[Any], _Outputs]]:
        if len(kinds := given.keys() & {"text_input", "audio", "samples"}) != 1:
            raise OptionError("Give exactly one of the inputs text_input, audio and samples.")
        kind, streaming = kinds.pop(), bool(given.pop("stream", [False])[0])
        own = "sampling_parameters" if kind == "text_input" else "transcription_parameters"
        for name in given.keys() - {kind, own}:
            raise unknown_name(f"input beside {kind}:", name, [own, "stream"])
        try:
            options = json.loads(given[own][0]) if own in given else {}
            text = given[kind][0].decode() if kind == "text_input" else None
        except (ValueError, RecursionError) as error:
            raise OptionError(f"Text must be UTF-8, and {own} JSON: {first_line(error)}") from None
        if not isinstance(options, dict):
            raise OptionError(f"{own} must be a JSON object.")
        if text is not None:
            return self._llm.generate_async(text, _sampling_params(options), streaming), _describe_text
        # As bytes, never as text, which would be a path on this machine.
        audio = bytes(given[kind][0]) if kind == "audio" else given[kind]
        if reserved := options.keys() & {"audio", "streaming", "max_duration_s"}:
            raise OptionError(f"A request cannot set {min(reserved)}.")
        handle = self._llm.transcribe_async(audio, streaming=streaming, max_duration_s=_MAX_AUDIO_S, **options)
        return handle, _describe_speech


class _Channel:
    """The one reference to a request's sender. While one lives, as it might in a traceback, a model cannot unload."""

    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()

    def send(self, response: Any) -> None:
        self._sender.send(response)

    def end(self, response: Any) -> None:
        try:
            self._sender.send(response, flags=backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        finally:
            self._sender = None

    async def abort_when_cancelled(self, handle: Any) -> None:
        while not self._sender.is_cancelled():
            await asyncio.sleep(_POLL_S)
        handle.abort()


class _Refusal(Exception):
    """Of a Triton error code and a message."""


def _sampling_params(options: dict[str, Any]) -> SamplingParams:
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are text
        options["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
    if isinstance(guide := options.get("guided_decoding"), dict):
        require_known("guided_decoding field", guide, GuidedDecodingParams)
        options["guided_decoding"] = GuidedDecodingParams(**guide)
    return SamplingParams(**options)


def _describe_text(result: Any) -> _Outputs:
    outputs = {"text_output": [output.text_diff for output in result.outputs]}
    if result.finished:
        outputs["finish_reason"] = [output.finish_reason for output in result.outputs]
        outputs["details"] = [json.dumps(_details(output)) for output in result.outputs]
    return outputs


def _details(output: Any) -> dict[str, Any]:
    fields = {name: getattr(output, name) for name in ("text", "token_ids", "stop_reason")}
    for name in ("logprobs", "prompt_logprobs"):
        if (entries := getattr(output, name)) is not None:
            fields[name] = [entry and {token: one.logprob for token, one in entry.items()} for entry in entries]
    return fields


def _describe_speech(result: Any) -> _Outputs:
    ending = {"finish_reason": [result.finish_reason], "details": [result.format("json")]} if result.finished else {}
    return {"text_output": [result.text_diff]} | ending


def _response(outputs: _Outputs) -> Any:
    arrays = {name: np.array([text.encode() for text in texts], object) for name, texts in outputs.items()}
    return backend.InferenceResponse([backend.Tensor(name, array) for name, array in arrays.items()])
