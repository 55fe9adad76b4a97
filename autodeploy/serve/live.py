"""The WebSocket for live audio, in WhisperLive's protocol."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import Field

from autodeploy.audio.live import Live
from autodeploy.audio.sources import mono, too_long
from autodeploy.audio.transcript import Segment
from autodeploy.serve.bodies import parse_json
from autodeploy.serve.errors import ApiError
from autodeploy.serve.guard import KEY_SUBPROTOCOL
from autodeploy.serve.protocol import OpenFields
from autodeploy.serve.service import Service

_RATE = 16000
_END = "END_OF_AUDIO"
_STEP_S = 0.5  # of new audio, or of waiting with some, before it is heard
_BACKLOG_S = 60.0  # of unheard audio; then the socket is not read
_NORMAL, _POLICY, _FAILURE, _TRY_LATER = 1000, 1008, 1011, 1013


class Hello(OpenFields):
    """The first message. Its other fields tune WhisperLive's own method, or name its models, and have no effect."""

    uid: Annotated[str, Field(max_length=256)] | int = ""
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    initial_prompt: str = ""
    hotwords: str = ""
    send_last_n_segments: Annotated[int, Field(ge=1, le=1000)] = 10
    audio_format: Literal["float32", "int16", "uint8"] = "float32"
    enable_translation: Literal[False] = False
    enable_diarization: Literal[False] = False
    word_timestamps: Literal[False] = False


def live_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.websocket("/")  # WhisperLive's clients take no path
    @router.websocket("/v1/audio/live")
    async def listen(socket: WebSocket) -> None:
        service.require_origin(socket.headers)
        await socket.accept(KEY_SUBPROTOCOL if KEY_SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
        with suppress(WebSocketDisconnect):
            await _Session(service, socket).run()

    return router


class _Session:
    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service, self._socket = service, socket
        self._uid: Any = None
        self._arrived, self._heard = asyncio.Event(), asyncio.Event()
        self._ending: dict[str, str] | None = None  # once no more audio will come: the last message, if any

    async def run(self) -> None:
        code = _NORMAL
        try:
            hello = await self._hello()
            with self._service.admit_audio():
                self._service.live_streams.add(self)
                await self._serve(hello)
        except Exception as group:
            cause = group.exceptions[0] if isinstance(group, ExceptionGroup) else group
            if isinstance(cause, WebSocketDisconnect):
                return
            error = self._service.explained(cause)
            if error.status == 429:
                await self._send(status="WAIT", message=1)  # minutes
            else:
                await self._send(status="ERROR", message=error.body["error"]["message"])
            code = _TRY_LATER if error.status == 429 else _FAILURE if error.status >= 500 else _POLICY
        finally:
            self._service.live_streams.discard(self)
        with suppress(RuntimeError):
            await self._socket.close(code)

    async def _hello(self) -> Hello:
        if not isinstance(text := await self._receive(), str):
            raise ApiError(400, 'The first message must be JSON text, such as {"uid": "a", "language": "en"}.')
        with suppress(ApiError):  # a client ignores an error that lacks its uid
            self._uid = getattr(parse_json(text.encode(), OpenFields), "uid", "")
        return parse_json(text.encode(), Hello)

    async def _serve(self, hello: Hello) -> None:
        prompt = f"{hello.initial_prompt} {hello.hotwords}"
        live = Live(self._service.llm.transcribe_async, _RATE, language=hello.language, task=hello.task, prompt=prompt)
        await live.update(ended=False)  # of no audio, which checks the options
        await self._send(message="SERVER_READY", backend="faster_whisper")  # with no other does a client keep segments
        async with asyncio.TaskGroup() as group:
            reader = group.create_task(self._read(live, np.dtype(hello.audio_format).newbyteorder("<")))
            await self._write(live, hello.send_last_n_segments)
            reader.cancel()
        if self._ending:
            await self._send(**self._ending)

    async def _read(self, live: Live, dtype: np.dtype) -> None:
        rest, total_s, limit_s = b"", 0.0, self._service.settings.max_audio_s
        while (data := await self._receive()) not in (None, _END, _END.encode()):
            if not isinstance(data, bytes):
                raise ApiError(400, f"Send audio in binary messages, and then {_END}.")
            data = rest + data  # a message may end inside a sample
            count = len(data) // dtype.itemsize
            rest = data[count * dtype.itemsize :]
            if (total_s := total_s + count / _RATE) > limit_s:
                self._ending = {"status": "ERROR", "message": str(too_long(limit_s))}
                break
            if count:
                live.feed(mono(np.frombuffer(data, dtype, count)[None]))
                self._service.metrics.audio.inc(count / _RATE)
            if live.unheard_s >= _STEP_S:
                self._arrived.set()
            while live.unheard_s > _BACKLOG_S:
                self._heard.clear()
                await self._heard.wait()
        self._ending = self._ending or ({"message": "DISCONNECT"} if data is None else {})
        self._arrived.set()
        while True:  # only to notice a disconnect
            await self._receive()

    async def _write(self, live: Live, num_kept: int) -> None:
        settled: deque[Segment] = deque(maxlen=num_kept)
        shown, detected, ended = None, None, False
        while not ended:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), _STEP_S)
            self._arrived.clear()
            if self._service.draining and self._ending is None:
                self._ending = {"message": "DISCONNECT"}
            if not (ended := self._ending is not None) and not live.unheard_s:
                continue
            self._heard.set()
            new, rest = await live.update(ended)
            if live.detected and not detected:
                detected = live.detected
                await self._send(language=detected.language, language_prob=detected.language_probability)
            if new and not rest and (shown is None or shown.text != new[-1].text):
                # The client keeps the last open segment, and saves it too unless its text is the last settled one's.
                await self._send_segments([*settled, *new[:-1]], new[-1])
            if new or rest != shown:
                await self._send_segments([*settled, *new], rest)
            settled += new
            shown = rest

    async def _send_segments(self, settled: list[Segment], rest: Segment | None) -> None:
        segments = [
            {"start": f"{one.start:.3f}", "end": f"{one.end:.3f}", "text": one.text, "completed": one is not rest}
            for one in ([*settled, rest] if rest else settled)
        ]
        if segments:
            await self._send(segments=segments)

    async def _receive(self) -> str | bytes | None:
        """None if the client is idle for too long."""
        try:
            message = await asyncio.wait_for(self._socket.receive(), self._service.settings.idle_timeout_s)
        except TimeoutError:
            return None
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message["bytes"] if message.get("text") is None else message["text"]

    async def _send(self, **content: Any) -> None:
        try:
            await self._socket.send_json({"uid": self._uid} | content)
        except RuntimeError:  # it has been closed
            raise WebSocketDisconnect from None
