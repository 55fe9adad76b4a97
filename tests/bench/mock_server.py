"""A loopback completions server. A prompt's first id picks how it behaves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

(
    HTTP_500,
    STALLS,
    EMPTY_BODY,
    NO_TOKENS,
    CUT_OFF,
    NO_REPLY,
    NOT_JSON,
    ERROR_EVENT,
    REDIRECT,
    ROLE_FIRST,
    NO_USAGE,
    BYTEWISE,
    TWO_PER_EVENT,
    IGNORES_STREAM,
    UNTIL_CLOSE,
) = range(1, 16)
WELL = 50
FIRST_TOKEN_S = 0.2


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.prompts, self.disconnected = [], set(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, "peer": self.client_address, **body})
        self.action, prompt = body["prompt"][0], tuple(body["prompt"])
        count = 0 if self.action == NO_TOKENS else body["max_tokens"]
        cached = {"cached_tokens": len(prompt) * (prompt in self.server.prompts)}
        usage = None if self.action == NO_USAGE else {"completion_tokens": count, "prompt_tokens_details": cached}
        self.server.prompts.add(prompt)
        if self.action == STALLS:
            self.rfile.read(1)
            self.server.disconnected.set()
        if self.action in (STALLS, NO_REPLY):
            self.close_connection = True
        elif self.action in (HTTP_500, REDIRECT):
            self._whole(b'{"error": "out of memory"}', 500 if self.action == HTTP_500 else 307)
        elif self.action in (EMPTY_BODY, NOT_JSON):
            self._whole(b"" if self.action == EMPTY_BODY else b"<html>Sign in</html>")
        elif body.get("stream") and self.action != IGNORES_STREAM:
            self._stream(count, usage)
        elif self.action == ERROR_EVENT:
            self._whole(b'{"error": {"message": "engine died"}}')
        else:
            self._whole(json.dumps({"choices": [{"text": "é" * count}], "usage": usage}, indent=1).encode())

    def _whole(self, content, status=200):
        self.send_response(status)
        if self.action != UNTIL_CLOSE:
            self.send_header("Content-Length", str(len(content) + (self.action == CUT_OFF)))
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(content)
        self.close_connection = self.action in (CUT_OFF, UNTIL_CLOSE)

    def _stream(self, count, usage):
        self.send_response(200)
        if self.action != UNTIL_CLOSE:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self._write(b": keep-alive\r\n\r\n")
        if self.action == ROLE_FIRST:
            self._event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
            time.sleep(FIRST_TOKEN_S)
        width = 2 if self.action == TWO_PER_EVENT else 1
        for _ in range(count // width):
            self._event({"choices": [{"text": "é" * width}]})
        self._event({"choices": [{"text": "", "finish_reason": "length"}]})
        if self.action == ERROR_EVENT:
            self._event({"error": {"message": "engine died"}})
        self.close_connection = self.action in (CUT_OFF, UNTIL_CLOSE)
        if self.action != CUT_OFF:
            self._event({"choices": [], "usage": usage})
            self._write(b"data: [DONE]\n\n")
            self._write(b"")

    def _event(self, event):
        data = f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode()
        for part in [data[at : at + 1] for at in range(len(data))] if self.action == BYTEWISE else [data]:
            self._write(part)

    def _write(self, data):
        self.wfile.write(data if self.action == UNTIL_CLOSE else b"%x\r\n%s\r\n" % (len(data), data))
