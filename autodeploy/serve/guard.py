"""Stands before every route: checks the key, bounds the body, turns failures into replies, and counts them."""

import hmac
import time

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.errors import ApiError, as_api_error, log
from autodeploy.serve.service import Service

KEY_SUBPROTOCOL = "bearer"
_OPEN_PATH = "/health"
_CLIENT_LEFT = 499
_SOCKET_STATUSES = {"websocket.accept": 101, "websocket.close": 403}


class Guard:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects and costs time for every event."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._settings, self._responses = app, service.settings, service.metrics.responses
        self._max_bytes = self._settings.max_audio_bytes if service.takes_audio else self._settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started_s, status, size = time.monotonic(), None, 0

        async def bounded_receive() -> Message:
            nonlocal size
            message = await receive()
            self._require_size(size := size + len(message.get("body", b"")))
            return message

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status or _SOCKET_STATUSES.get(message["type"]))
            await send(message)

        try:
            headers = dict(scope["headers"])
            if scope["path"] != _OPEN_PATH:
                self._require_key(scope, headers.get(b"authorization", b""))
            self._require_size(int(headers.get(b"content-length", 0)))
            await self._app(scope, bounded_receive, noting_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = as_api_error(error).response
            if status is None:
                await response(scope, receive, noting_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the path itself, which the client chooses
            self._responses.labels(route, status or _CLIENT_LEFT).inc()
            if self._settings.access_log:
                log.info("%s %d %.0f ms", route, status or _CLIENT_LEFT, 1000 * (time.monotonic() - started_s))

    def _require_key(self, scope: Scope, authorization: bytes) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = authorization.partition(b" ")
        keys = [key.strip()] if scheme.lower() == b"bearer" else []
        if scope["type"] == "websocket":  # a browser cannot give one a header
            offered = scope.get("subprotocols", ())
            keys += [one.encode(errors="replace") for one in offered if KEY_SUBPROTOCOL in offered][:2]
            keys += [one.encode() for one in QueryParams(scope["query_string"]).getlist("token")[:1]]
        if not any(hmac.compare_digest(one, self._settings.api_key.encode()) for one in keys):
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _require_size(self, size: int) -> None:
        if size > (limit := self._max_bytes):
            raise ApiError(413, f"The body is larger than the limit of {limit:,} bytes.", code="request_too_large")
