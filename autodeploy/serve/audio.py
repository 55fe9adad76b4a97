"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import math
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, ValidationError, WithJsonSchema
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Message, Receive, Scope, Send

from autodeploy.audio.handle import TranscriptionHandle
from autodeploy.audio.transcript import Transcript
from autodeploy.serve.bodies import documented, explained, media_type
from autodeploy.serve.encoding import LAST_EVENT, STREAM_HEADERS, event, json_response
from autodeploy.serve.errors import ApiError
from autodeploy.serve.protocol import Fields
from autodeploy.serve.service import Service

_FORM = "multipart/form-data"
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioRequest(Fields):
    model_config = ConfigDict(strict=False)  # a form has only text

    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: float = 0.0
    seed: int = 0
    stream: bool = False
    timestamp_granularities: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] = "auto"


def audio_router(service: Service) -> APIRouter:
    router, described = APIRouter(), documented(AudioRequest, _FORM)

    @router.post("/v1/audio/transcriptions", openapi_extra=described)
    async def create_transcription(request: Request) -> Response:
        return _Reply(service, request, "transcribe")

    @router.post("/v1/audio/translations", openapi_extra=described)
    async def create_translation(request: Request) -> Response:
        return _Reply(service, request, "translate")

    return router


class _Reply(Response):
    """It holds its place from before the upload, and the work does not outlive it."""

    def __init__(self, service: Service, request: Request, task: str) -> None:
        super().__init__()
        self._service, self._request, self._task = service, request, task

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        service.require_origin(self._request.headers)
        with service.admit_audio():
            form = await self._read_form(scope, receive)
            try:
                body = _checked(form)
                service.require_model(body.model)
                await self._answer(body, scope, receive, send)
            except Exception as error:
                raise service.explained(error) from None
            finally:
                await form.close()

    async def _read_form(self, scope: Scope, receive: Receive) -> FormData:
        """All but the first megabyte of the file goes to a temporary file with no name."""
        idle_s = self._service.settings.idle_timeout_s

        async def patient_receive() -> Message:
            try:
                return await asyncio.wait_for(receive(), idle_s)
            except TimeoutError:
                raise ApiError(408, f"The upload stalled for {idle_s:g} s.", headers={"Connection": "close"}) from None

        if media_type(self._request) != _FORM:
            raise ApiError(415, f"Send the audio as the field 'file' of a {_FORM} body, as `curl -F file=@a.wav` does.")
        chunks = Request(scope, patient_receive).stream()
        try:
            return await MultiPartParser(self._request.headers, chunks, max_files=1, max_fields=32).parse()
        except (MultiPartException, FormParserError, UnicodeError, LookupError) as error:
            raise ApiError(400, f"The form is not valid: {str(error).rstrip('.'):.200}.") from None

    async def _answer(self, body: AudioRequest, scope: Scope, receive: Receive, send: Send) -> None:
        service, started_s = self._service, time.monotonic()
        options = {name: getattr(body, name) for name in ("language", "prompt", "temperature", "seed")}
        options |= {"task": self._task, "streaming": body.stream, "max_duration_s": service.settings.max_audio_s}
        handle = service.llm.transcribe_async(body.file.file, **options)
        watcher = asyncio.create_task(_abort_on_disconnect(receive, handle))
        try:
            result = await anext(handle)  # before the status, so that a file that is not audio is a 400
            if body.stream:
                service.metrics.first_token.observe(time.monotonic() - started_s)
                result = await self._stream(result, handle, send)
            elif result.finish_reason == "stop":
                await self._whole(result, body.response_format)(scope, receive, send)
            service.metrics.request.observe(time.monotonic() - started_s)
            service.metrics.audio.inc(result.duration)
        finally:
            handle.abort()
            watcher.cancel()

    def _whole(self, result: Transcript, name: str) -> Response:
        if name in _MEDIA_TYPES:
            return Response(result.format(name), media_type=_MEDIA_TYPES[name])
        content = {"text": result.text}
        if name == "verbose_json":
            content = {"task": self._task} | result.as_dict() | {"language": result.language or ""}
        return json_response(content | {"usage": {"type": "duration", "seconds": math.ceil(result.duration)}})

    async def _stream(self, result: Transcript, handle: TranscriptionHandle, send: Send) -> Transcript:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            while True:
                if result.text_diff:
                    data = event({"type": "transcript.text.delta", "delta": result.text_diff})
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                if result.finished:
                    break
                result = await anext(handle)
            ending = event({"type": "transcript.text.done", "text": result.text})
        except Exception as error:
            ending = event(self._service.explained(error).body)
        await send({"type": "http.response.body", "body": ending + LAST_EVENT})
        return result


def _checked(form: FormData) -> AudioRequest:
    for name, value in form.multi_items():
        if (name, value) == ("timestamp_granularities[]", "word"):
            raise ApiError(400, "There are no word timestamps. Ask only for 'segment'.", "timestamp_granularities")
        if value != form[name]:
            raise ApiError(400, f"{name:.80} is given more than once, with different values.", name[:80])
    fields = {name: value for name, value in form.items() if value != ""}
    try:
        body = AudioRequest.model_validate(fields)
    except ValidationError as error:
        raise explained(error, fields) from None
    if not isinstance(body.file, UploadFile):
        raise ApiError(400, "file must be an upload, as `curl -F file=@a.wav` makes, not text.", "file")
    if body.stream and body.response_format not in ("json", "text"):
        raise ApiError(400, "A stream has only text. Drop stream, or use the response_format json or text.", "stream")
    return body


async def _abort_on_disconnect(receive: Receive, handle: TranscriptionHandle) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    handle.abort()
