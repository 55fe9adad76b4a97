"""A small HTTP/1.1 client. General ones cost too much for each streamed token, and would be what is measured."""

import asyncio
import re
import ssl
import time
from collections.abc import AsyncGenerator, Mapping
from urllib.parse import SplitResult

from autodeploy.errors import EngineError

_READ_BYTES = 2**16
_MAX_COMPLAINT_BYTES = 1024
_MAX_IDLE_S = 1.0
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Body:
    """Takes the bytes that follow the headers, and gives those of the body."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._chunked = "chunked" in headers.get("transfer-encoding", "")
        self._left = int(headers.get("content-length", -1))
        self._buffer = b""
        self.ends_on_close = not self._chunked and self._left < 0
        self.done = not self._chunked and self._left == 0

    def feed(self, data: bytes) -> bytes:
        if not self._chunked:
            self._left -= len(data)
            self.done = not self.ends_on_close and self._left <= 0
            return data
        buffer, parts, at = self._buffer + data, [], 0
        while (line_end := buffer.find(b"\r\n", at)) >= 0:
            end = line_end + 2 + (size := int(buffer[at:line_end].partition(b";")[0], 16))
            if size <= 0:
                self.done = buffer.find(b"\r\n\r\n", line_end) >= 0
                break
            if end + 2 > len(buffer):
                break
            parts.append(buffer[line_end + 2 : end])
            at = end + 2
        self._buffer = buffer[at:]
        return b"".join(parts)


class Client:
    """Posts JSON to one URL, over as many kept connections as there are requests at once. It follows no redirect."""

    def __init__(self, url: SplitResult, headers: Mapping[str, str]) -> None:
        secure = url.scheme == "https"
        self._host, self._port = url.hostname, url.port or (443 if secure else 80)
        self._tls = ssl.create_default_context() if secure else None
        self._idle: list[tuple[float, Connection]] = []
        fields = {"Host": url.netloc, "Content-Type": "application/json", "Accept-Encoding": "identity", **headers}
        target = url.path + (f"?{url.query}" if url.query else "")
        self._head = f"POST {target} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())

    async def post(self, payload: bytes) -> AsyncGenerator[bytes, None]:
        """The reply's body, as it arrives. Leaving early closes the connection, which tells the server to stop."""
        connection, head = await self._send(f"{self._head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
        (reader, writer), reusable = connection, False
        try:
            version, status, headers = _parse_head(head)
            body, complaint = Body(headers), b""
            while not body.done and len(complaint) < _MAX_COMPLAINT_BYTES:
                if not (data := await reader.read(_READ_BYTES)):
                    if body.ends_on_close or status != 200:
                        break
                    raise EngineError("The server closed the connection in the middle of its reply.")
                if status != 200:
                    complaint += body.feed(data)
                elif part := body.feed(data):
                    yield part
            reusable = body.done and version == "1.1" and "close" not in headers.get("connection", "")
            if status != 200:
                raise EngineError(f"HTTP {status}: {' '.join(complaint.decode(errors='replace').split()):.200}")
        finally:
            if reusable:
                self._idle.append((time.monotonic(), connection))
            else:
                writer.transport.abort()

    async def _send(self, message: bytes) -> tuple[Connection, bytes]:
        reader, writer = await self._connect()
        try:
            writer.write(message)
            return (reader, writer), await reader.readuntil(b"\r\n\r\n")
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                raise EngineError("The server closed the connection without a reply.") from None
            raise

    async def _connect(self) -> Connection:
        """Nothing is ever sent twice, so a connection that the server may be about to close is not used."""
        while self._idle:
            since, (reader, writer) = self._idle.pop()
            if time.monotonic() - since < _MAX_IDLE_S and not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.transport.abort()
        try:
            return await asyncio.open_connection(self._host, self._port, ssl=self._tls)
        except OSError as error:
            raise EngineError(f"Cannot connect to {self._host}:{self._port}: {error}.") from None


def _parse_head(head: bytes) -> tuple[str, int, dict[str, str]]:
    first, *lines = head.decode("latin-1").lower().split("\r\n")
    if not (match := re.match(r"http/(1\.[01]) (\d{3})", first)):
        raise EngineError(f"The reply is not HTTP: {head[:40]!r}.")
    return match[1], int(match[2]), {name: value.strip() for name, _, value in (one.partition(":") for one in lines)}
