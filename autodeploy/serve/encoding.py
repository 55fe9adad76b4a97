"""JSON replies and server-sent events. pydantic's encoder takes a third of the time of the standard one."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

LAST_EVENT = b"data: [DONE]\n\n"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def event(content: Any) -> bytes:
    data = to_json(content)
    if not data.isascii():  # some clients split lines as str.splitlines does
        for char in "\x85\u2028\u2029":
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return b"data: %b\n\n" % data
