"""The life of the HTTP server: it drains on a signal, and ends when the engine does."""

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from autodeploy.errors import EngineError
from autodeploy.serve.errors import log
from autodeploy.serve.port import prepare_to_listen
from autodeploy.serve.service import Service

_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close it first
_LAST_WORDS_S = 1.0
_MAX_MESSAGE_BYTES = 4 * 2**20  # a minute of float32 audio


class _Http(HttpToolsProtocol):
    """httptools drops the body of a request that offers HTTP/2. Such a connection goes to h11, which is slower."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._arguments: dict[str, Any] | None = arguments

    def data_received(self, data: Any) -> None:
        arguments, self._arguments = self._arguments, None
        if arguments is None or b"\r\nupgrade: h2c" not in bytes(data).partition(b"\r\n\r\n")[0].lower():
            return super().data_received(data)
        transport, successor = self.transport, H11Protocol(**arguments)
        self.connection_lost(ConnectionError())  # with an error, it leaves the transport open
        transport.set_protocol(successor)
        successor.connection_made(transport)
        successor.data_received(data)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Service, on_ready: Callable[[], None] = lambda: None) -> None:
        config = uvicorn.Config(
            app,
            http=_Http,
            ws="websockets-sansio" if service.takes_audio else "none",
            ws_max_size=_MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a client that is far ahead is not being read, and neither are its pongs
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=8192,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready
        self._failed_s: float | None = None
        self._drain_until_s: float | None = None
        self.failure: EngineError | None = None

    def serve_on(self, listener: socket.socket) -> None:
        """Until a signal, or until the engine fails, which is then raised."""
        prepare_to_listen(listener)
        self.run([listener])
        if self.failure:
            raise self.failure

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. uvicorn's own handler would have the signal kill the process afterwards."""
        self._drain_until_s = time.monotonic() + (0 if self.should_exit else self._service.settings.drain_timeout_s)
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """After a failure the port stays open for a moment, so that a health check sees why."""
        self._note_failure()
        if self._failed_s and time.monotonic() - self._failed_s > _LAST_WORDS_S:
            self.handle_exit(0, None)
            self._drain_until_s = time.monotonic()
        return await super().on_tick(counter)

    def _note_failure(self) -> None:
        try:
            self._service.llm.check_health()
        except EngineError as error:
            self.failure, self._failed_s = error, self._failed_s or time.monotonic()

    async def _close(self, sockets: list[socket.socket] | None) -> None:
        """uvicorn closes WebSockets at once, so live streams first get a moment to send their last words."""
        self._service.draining = True
        for server in self.servers:
            server.close()
        while self._service.live_streams and time.monotonic() < (self._drain_until_s or 0):
            await asyncio.sleep(0.02)
        await super().shutdown(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self.failure:
            log.info("Draining: requests in flight have %g s to finish.", self._service.settings.drain_timeout_s)
        closing = asyncio.create_task(self._close(sockets))
        while not closing.done() and time.monotonic() < (self._drain_until_s or 0):
            await asyncio.wait([closing], timeout=0.1)
        self._note_failure()
        # Those that are left get an error from the engine, and a moment to read it.
        await asyncio.to_thread(self._service.llm.shutdown)
        await asyncio.wait([closing], timeout=_LAST_WORDS_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing
