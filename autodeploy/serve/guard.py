"""Stands before every route: checks the key, bounds the body, turns failures into replies, and counts them."""

import hmac
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.errors import ApiError, as_api_error, log
from autodeploy.serve.service import Service

_OPEN_PATH = "/health"
_CLIENT_LEFT = 499


class Guard:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects and costs time for every event."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._settings, self._responses = app, service.settings, service.metrics.responses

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
            status = message.get("status", status)
            await send(message)

        try:
            headers = dict(scope["headers"])
            if scope["path"] != _OPEN_PATH:
                self._require_key(headers.get(b"authorization", b""))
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

    def _require_key(self, authorization: bytes) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._settings.api_key.encode()):
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _require_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"The body is larger than the limit of {limit:,} bytes.", code="request_too_large")
