"""The audio routes and the WebSocket, on loopback."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support.engines import PATIENCE_S, eventually
from support.servers import NAME, Borrowed, Running
from support.speech import RATE, bursts, encoded

WAV, KEY, PAGE = encoded(bursts(5)), "secret", "https://page.example"
SCRIPT = [0, " one é", 2, 2.5, " two", 4]
FORM = {"Content-Type": "multipart/form-data; boundary=x", "Authorization": f"Bearer {KEY}"}


def form(data=WAV, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts += [b'name="file"; filename="a"\r\n\r\n' + data] if data is not None else []
    return b"".join(b"--x\r\nContent-Disposition: form-data; %b\r\n" % part for part in parts) + b"--x--\r\n"


@pytest.fixture(scope="module")
def shared_server(shared_dictated):
    limits = {"max_audio_bytes": 2**21, "max_audio_s": 40, "max_audio_clients": 4}
    with Running(Borrowed(shared_dictated.llm), api_key=KEY, allowed_origins=(PAGE,), **limits) as server:
        yield server


@pytest.fixture
def server(shared_server, dictated):
    dictated.say(SCRIPT)
    yield shared_server
    dictated.going.set()
    eventually(lambda: not shared_server.metric("audio_clients"))


def transcribe(server, data=WAV, **fields):
    return server.client.audio.transcriptions.create(model=NAME, file=("a.wav", data), **fields)


def upload(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
    headers = FORM | {"Host": "here", "Content-Length": length or len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"POST /v1/audio/transcriptions HTTP/1.1\r\n{head}\r\n".encode() + body)
    return connection


@contextlib.contextmanager
def live(server, path=f"/?token={KEY}", hello=None, **options):
    with connect(f"ws://127.0.0.1:{server.port}{path}", proxy=None, **options) as client:
        client.send(json.dumps({"uid": "u"} | (hello or {})))
        yield client


def next_message(client):
    message = json.loads(client.recv(PATIENCE_S))
    assert message.pop("uid") == "u"
    return message


def remaining(client):
    messages = []
    with contextlib.suppress(ConnectionClosed):
        while True:
            messages.append(next_message(client))
    return messages


def test_every_response_format(server, dictated):
    reply = transcribe(server)
    assert (reply.text, reply.usage.seconds) == ("one é two", 5)
    assert transcribe(server, response_format="text") == "one é two\n"
    assert "2\n00:00:02,500 --> 00:00:04,000\ntwo\n" in transcribe(server, response_format="srt")
    assert transcribe(server, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:02.000\none é")
    reply = transcribe(server, response_format="verbose_json", language="fr", timestamp_granularities=["segment"])
    type(reply).model_validate(reply.to_dict(), strict=True)
    assert (reply.language, reply.duration, [one.start for one in reply.segments]) == ("fr", 5, [0, 2.5])
    assert server.client.audio.translations.create(model=NAME, file=WAV, prompt="a cat").text == "one é two"
    assert len({params.script.opening[1] for _, params in dictated.requests[-2:]}) == 2
    assert "multipart/form-data" in server.fetch("/openapi.json", headers=FORM)[1]


def test_ten_streams_in_a_row_and_several_at_once(server):
    def stream(index):
        *deltas, done = transcribe(server, stream=True)
        assert "".join(event.delta for event in deltas) == done.text == "one é two"

    for index in range(10):
        stream(index)
    eventually(lambda: not server.metric("audio_clients"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(stream, range(3)))


def test_bad_uploads(server):
    for body, headers, status, message in [
        (form(b"Dear diary"), {}, 400, "not audio"),
        (form(b"Dear diary", stream="true"), {}, 400, "not audio"),
        (form(encoded(np.zeros(50 * RATE), "flac", "flac")), {}, 400, "limit of 40 s"),
        (form(None, file="/a/path.wav"), {}, 400, "must be an upload"),
        (form(None, model=NAME), {}, 400, "file: Field required"),
        (form()[:-900], {}, 400, "file: Field required"),
        (b"--y\r\n", {}, 400, "form is not valid"),
        (form(langage="fr"), {}, 400, "Did you mean 'language'"),
        (form(language="xx"), {}, 400, "Unknown language"),
        (form(temperature="nan"), {}, 400, "temperature"),
        (form(**{"timestamp_granularities[]": "word"}), {}, 400, "no word timestamps"),
        (form(stream="true", response_format="srt"), {}, 400, "only text"),
        (form(model="other"), {}, 404, "no model"),
        (b"{}", {"Content-Type": "application/json"}, 415, "multipart"),
        (b"", {"Content-Length": str(2**22)}, 413, "2,097,152"),
        (b"", {"Authorization": "Bearer wrong"}, 401, "API key"),
        (b"", {"Origin": "https://other.example"}, 403, "--allow-origin"),
        (form(), {"Origin": PAGE}, 200, "two"),
    ]:
        reply = server.fetch("/v1/audio/transcriptions", body, FORM | headers)
        assert reply[0] == status and message in reply[1], reply
    assert server.fetch(f"/v1/audio/transcriptions?token={KEY}", b"")[0] == 401
    with pytest.raises(openai.NotFoundError, match=r"speech model.*/v1/audio/transcriptions"):
        server.chat()


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_disconnect_ends_the_work(server, dictated, stream):
    dictated.going.clear()
    with upload(server, form(encoded(bursts(30)), stream=stream, language="en")):
        eventually(lambda: dictated.requests)
    eventually(lambda: not server.metric("audio_clients"))
    dictated.going.set()
    eventually(lambda: not dictated.llm.stats().running)
    assert len(dictated.requests) == 1


def test_clients_past_the_limit_are_told_to_wait(server):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(upload(server, b"--x", length=999))
        eventually(lambda: server.metric("audio_clients") == 4)
        with pytest.raises(openai.RateLimitError):
            transcribe(server, b"")
        with live(server) as client:
            assert remaining(client) == [{"status": "WAIT", "message": 1}]


def test_idle_clients_are_dropped(dictated):
    with Running(Borrowed(dictated.llm), idle_timeout_s=0.3) as server:
        with upload(server, b"--x", length=999) as connection:
            assert b" 408 " in connection.recv(999)
        with live(server) as client:
            assert remaining(client)[1:] == [{"message": "DISCONNECT"}]


def test_the_websocket_needs_the_key_and_a_known_origin(server):
    for path, options, status in [
        ("/", {}, 401),
        ("/v1/audio/live?token=wrong", {"subprotocols": [KEY]}, 401),
        (f"/?token={KEY}", {"origin": "https://other.example"}, 403),
        (f"/?token={KEY}", {"origin": "null"}, 403),
        (f"/other?token={KEY}", {}, 403),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)), live(server, path, **options):
            pass
    for options in (
        {"additional_headers": {"Authorization": f"Bearer {KEY}"}, "origin": server.url},
        {"subprotocols": ["bearer", KEY], "origin": PAGE},
    ):
        with live(server, "/v1/audio/live", **options) as client:
            assert next_message(client)["message"] == "SERVER_READY"


def test_live_segments_settle_once_and_the_rest_at_the_end(server, dictated):
    (samples := bursts(5.5))[2 * RATE : 9 * RATE // 4] = 0
    data = np.int16(samples * 2**15).tobytes()
    with live(server, hello={"audio_format": "int16", "use_vad": True}) as client:
        assert next_message(client) == {"message": "SERVER_READY", "backend": "faster_whisper"}
        client.send(data[:3])  # it ends inside a sample
        client.send(data[3:])
        assert next_message(client)["language"] == "en"
        first = {"start": "0.000", "end": "2.000", "text": " one é", "completed": True}
        rest = {"start": "2.500", "end": "4.000", "text": " two", "completed": False}
        assert next_message(client)["segments"] == [first, rest]
        dictated.say([0.4, " two three", 3])
        client.send(b"END_OF_AUDIO")
        settled, last = remaining(client)[-1]["segments"]
        assert settled == first and (last["text"], last["completed"]) == (" two three", True)
        assert float(last["end"]) == pytest.approx(5, abs=0.3) and client.close_code == 1000


def test_bad_live_input_gets_its_reason(server):
    for hello, data, message in [
        ({"language": "xx"}, None, "Unknown language"),
        ({"word_timestamps": True}, None, "word_timestamps"),
        ({}, "text", "binary"),
        ({}, np.full(RATE, np.nan, np.float32).tobytes(), "NaN"),
        ({"audio_format": "uint8"}, bytes(41 * RATE), "limit of 40 s"),
    ]:
        with live(server, hello=hello) as client:
            if data:
                client.send(data)
            error = remaining(client)[-1]
            assert error["status"] == "ERROR" and message in error["message"]


def test_a_draining_server_settles_its_live_streams(dictated):
    dictated.say([0, " one", 2])
    with Running(Borrowed(dictated.llm)) as server, live(server, hello={"language": "en"}) as client:
        next_message(client)
        client.send(bursts(2).tobytes())
        assert not next_message(client)["segments"][0]["completed"]
        server.server.handle_exit(0, None)
        last, goodbye = remaining(client)
        assert last["segments"][0]["completed"] and goodbye == {"message": "DISCONNECT"}
