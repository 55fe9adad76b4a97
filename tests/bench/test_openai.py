import asyncio
import socket

import pytest
from bench import mock_server as mock

from autodeploy.bench.backends.http import Body
from autodeploy.bench.backends.openai import OpenAiBackend, parse_url
from autodeploy.bench.load import Driver, Load
from autodeploy.bench.protocol import Request, Setup
from autodeploy.errors import OptionError

both_ways = pytest.mark.parametrize("streaming", [False, True])


def send(url, *actions, timeout_s=60, **fields):
    async def run():
        backend = OpenAiBackend(Setup("served-name", "", url=url, **fields))
        requests = [Request([action, 60, 61], 6) for action in actions]
        return (await Driver(backend, timeout_s, keep_outputs=True).run(requests, Load(1))).records

    return asyncio.run(run())


@both_ways
@pytest.mark.parametrize(
    "action", [mock.WELL, mock.BYTEWISE, mock.TWO_PER_EVENT, mock.IGNORES_STREAM, mock.UNTIL_CLOSE]
)
def test_tokens_are_counted_however_the_reply_is_framed(server, action, streaming):
    records = send(server.url, action, action, streaming=streaming)
    assert [(one.status, one.output_tokens, one.text) for one in records] == [("ok", 6, "é" * 6)] * 2
    assert [record.cached_tokens for record in records] == [0, 3]


@both_ways
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (mock.HTTP_500, 'HTTP 500: {"error": "out of memory"}'),
        (mock.REDIRECT, "HTTP 307"),
        (mock.EMPTY_BODY, "The reply is empty"),
        (mock.NO_TOKENS, "too few tokens"),
        (mock.CUT_OFF, "in the middle of its reply"),
        (mock.NO_REPLY, "without a reply"),
        (mock.NOT_JSON, "not a JSON object"),
        (mock.ERROR_EVENT, "engine died"),
    ],
)
def test_a_bad_reply_fails_its_own_request_only(server, action, cause, streaming):
    before, failed, after = send(server.url, mock.WELL, action, mock.WELL, streaming=streaming)
    assert (before.status, after.status) == ("ok", "ok")
    assert failed.status != "ok" and cause in failed.error
    assert len(server.requests) == 3


def test_a_stalled_request_times_out_and_disconnects(server):
    (record,) = send(server.url, mock.STALLS, timeout_s=0.5, streaming=True)
    assert record.status == "timeout" and server.disconnected.wait(30)


def test_a_role_only_chunk_is_not_the_first_token(server):
    (record,) = send(server.url, mock.ROLE_FIRST, streaming=True)
    assert record.status == "ok" and record.first_token_s - record.start_s >= mock.FIRST_TOKEN_S


def test_without_usage_only_a_stream_can_be_counted(server):
    assert send(server.url, mock.NO_USAGE, streaming=True)[0].status == "ok"
    assert "no usage" in send(server.url, mock.NO_USAGE)[0].error


def test_a_refused_connection_is_a_failed_request():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        (record,) = send(f"http://127.0.0.1:{unheard.getsockname()[1]}", mock.WELL)
    assert record.status == "error" and "Cannot connect to 127.0.0.1" in record.error


def test_what_is_sent(server):
    options = {"extra_body": {"cache_salt": "x", "ignore_eos": None}}
    send(server.url, mock.WELL, api_key="secret", eos_id=7, options=options)
    (sent,) = server.requests
    assert sent.pop("headers")["Authorization"] == "Bearer secret" and sent.pop("peer")
    asked = {"model": "served-name", "prompt": [mock.WELL, 60, 61], "max_tokens": 6, "temperature": 0, "stream": False}
    assert sent == {"path": "/v1/completions", "stop_token_ids": [7], "cache_salt": "x", **asked}


def test_connections_are_reused(server):
    send(server.url, *[mock.WELL] * 10, streaming=True)
    assert len({request["peer"] for request in server.requests}) < 10


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_any_spelling_of_the_address_reaches_the_endpoint(server, suffix):
    assert parse_url(server.url + suffix).geturl() == f"{server.url}/v1/completions"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "needs --url"),
        ("{}", "must have the form"),
        ("http://{}x", "must have the form"),
        ("http://me:secret@{}", "Use --api_key"),
        ("http://{}/v1/chat/completions", "takes no token ids"),
    ],
)
def test_an_unusable_address_is_refused(server, template, message):
    with pytest.raises(OptionError, match=message):
        parse_url(template.format(server.url.removeprefix("http://")))


def test_a_chunked_body_can_be_cut_anywhere():
    wire = b"3;ext=1\r\na\r\n\r\nA\r\n0123456789\r\n0\r\nTrailer: x\r\n\r\n"
    for cut in range(len(wire)):
        body = Body({"transfer-encoding": "chunked"})
        first = body.feed(wire[:cut])
        assert not body.done
        assert first + body.feed(wire[cut:]) == b"a\r\n0123456789" and body.done
