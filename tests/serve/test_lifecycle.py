import asyncio
import json
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from autodeploy import EngineError, OptionError
from autodeploy.cli import main
from autodeploy.serve import port as ports
from autodeploy.serve.port import reserve_port
from support.engines import PATIENCE_S, Gate, eventually, start
from support.servers import Borrowed, Running, chat_tokenizer

KEY = "sk-open-sesame"
LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def guarded(llm):
    with Running(Borrowed(llm), api_key=KEY, max_queue=2, max_body_bytes=2000, access_log=True) as server:
        yield server


@pytest.fixture
def gate(guarded):
    gate = guarded.llm.processor = Gate()
    yield gate
    gate.open()
    guarded.llm.processor = None
    guarded.assert_drains()


def test_the_key_guards_every_route_but_health(guarded):
    assert guarded.fetch("/health")[0] == 200
    paths = [*json.loads(guarded.fetch("/openapi.json", None, {"Authorization": f"bearer {KEY}"})[1])["paths"]]
    for path in {*paths, "/openapi.json", "/health/", "/nothing"} - {"/health"}:
        for headers in ({}, {"Authorization": KEY}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": "Bearer é"}):
            assert guarded.fetch(path, None, headers)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()
    assert guarded.complete(max_tokens=1).choices


def test_prompts_and_keys_stay_out_of_the_log(guarded, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "autodeploy.serve")
    secret = "my secret"
    guarded.complete(secret, max_tokens=1)
    guarded.fetch(f"/{KEY}?key={KEY}")
    monkeypatch.setattr(guarded.llm, "generate_async", lambda prompt, *rest: int(prompt))
    with pytest.raises(openai.InternalServerError, match="ValueError"):
        guarded.complete(secret)
    eventually(lambda: "/v1/completions 500" in caplog.text)
    assert "/v1/completions 200" in caplog.text and "raised ValueError" in caplog.text
    assert secret not in caplog.text and KEY not in caplog.text


def test_a_large_body_is_refused_before_it_is_all_sent(guarded):
    head = guarded.message({}).partition(b"Content-Length")[0]
    for rest in (b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n1000\r\n" + b" " * 4096):
        with socket.create_connection(("127.0.0.1", guarded.port), PATIENCE_S) as connection:
            connection.sendall(head + rest)
            assert connection.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(openai.APIStatusError, match="2,000 bytes"):
        guarded.complete("a" * 2**20)


def test_a_full_queue_is_a_429_until_there_is_room(guarded, gate):
    with guarded.send(LONG | {"n": 65}):
        gate.wait()
        with pytest.raises(openai.RateLimitError, match="at most 66") as caught:
            guarded.complete(n=2)
        assert caught.value.response.headers["Retry-After"] == "1"
    gate.open()
    guarded.assert_drains()
    assert len(guarded.complete(n=2, max_tokens=1).choices) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_its_request_at_the_next_step(guarded, gate, llm, stream):
    before = llm.stats().generated_tokens
    with guarded.send(LONG | {"stream": stream}):
        gate.wait()
        gate.step(2)
    eventually(lambda: not llm._engine._inbox.empty())
    gate.open()
    guarded.assert_drains()
    assert llm.stats().generated_tokens - before == 3


def cramped(server):
    """A stream of large events, of which the kernel takes only a few."""
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return server.send(LONG | {"max_tokens": 60, "n": 8, "logprobs": 20, "stream": True}, receive_buffer=4096)


def test_a_slow_reader_holds_little_and_then_gets_everything(llm):
    with Running(Borrowed(llm)) as server, cramped(server) as connection:
        eventually(lambda: server.metric("sequences_running"))
        eventually(lambda: not server.metric("sequences_running"))
        (protocol,) = server.server.server_state.connections
        held, data = protocol.transport.get_write_buffer_size(), b""
        assert server.metric("sequences_admitted") == 8
        while b"[DONE]" not in data:
            data += connection.recv(2**16)
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]
    assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 8 * 60
    assert len(events) < 8 * 40 and held < len(data) / 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_reader_that_has_stopped_loses_its_place(llm, monkeypatch):
    monkeypatch.setattr(ports, "STALLED_READER_S", 0.5)
    with Running(Borrowed(llm)) as server, cramped(server):
        eventually(lambda: server.metric("sequences_admitted"))
        server.assert_drains()


@pytest.mark.slow
def test_a_thousand_streams_with_a_third_dropped_leave_nothing_behind(server, llm):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gate = server.llm.processor = Gate()
    cancelled = server.metric("sequences_finished_total", reason="cancelled")

    async def client(number, everyone_is_in):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        writer.write(server.message(LONG | fields | ({"max_tokens": 8} if number % 3 else {})))
        await reader.readuntil(b"\r\n\r\n")
        await everyone_is_in.wait()
        gate.open()
        data = await reader.readuntil(b"[DONE]" if number % 3 else b"data: ") if number % 6 else b""
        writer.transport.abort()
        return b'"completion_tokens":8,' in data

    async def clients():
        barrier = asyncio.Barrier(1000)
        return await asyncio.gather(*(client(number, barrier) for number in range(1000)))

    assert asyncio.run(clients()) == [bool(number % 3) for number in range(1000)]
    server.assert_drains()
    assert server.metric("sequences_finished_total", reason="cancelled") - cancelled == 334
    eventually(lambda: not server.server.server_state.tasks and not llm._engine._pending)


def test_a_signal_closes_the_port_and_lets_requests_finish(llm):
    with Running(Borrowed(llm)) as server:
        gate = server.llm.processor = Gate()
        stream = server.complete(max_tokens=5, stream=True, extra_body={"ignore_eos": True})
        gate.wait()
        server.server.handle_exit(signal.SIGTERM, None)
        eventually(lambda: server.listener.fileno() < 0)
        gate.open()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        server.join()
    assert server.error is None


@pytest.mark.slow
def test_requests_that_outlast_the_drain_get_an_error(model):
    with start(model, tokenizer=chat_tokenizer()) as llm, Running(llm, drain_timeout_s=0) as server:
        stream = server.complete(max_tokens=2000, n=64, stream=True, extra_body={"ignore_eos": True})
        idle = socket.create_connection(("127.0.0.1", server.port))
        idle.sendall(server.message(LONG)[:-5])
        server.server.handle_exit(signal.SIGTERM, None)
        with idle, pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        server.join()
    assert server.error is None


@pytest.mark.slow
def test_when_the_engine_dies_requests_and_health_fail_and_the_server_ends(model, monkeypatch):
    with start(model, tokenizer=chat_tokenizer()) as llm, Running(llm) as server, ThreadPoolExecutor() as pool:
        monkeypatch.setattr("autodeploy.serve.server._LAST_WORDS_S", PATIENCE_S)
        released = threading.Event()
        monkeypatch.setattr(llm._engine._delivery, "deliver", lambda *_: released.wait(PATIENCE_S) / 0)
        stream, whole = server.complete(stream=True), pool.submit(server.fetch, "/v1/completions", LONG)
        eventually(lambda: server.metric("sequences_admitted") == 2)
        released.set()
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(stream)
        assert whole.result()[0] == server.fetch("/health")[0] == server.fetch("/v1/completions", LONG)[0] == 503
        monkeypatch.setattr("autodeploy.serve.server._LAST_WORDS_S", 0)
        server.join()
    assert isinstance(server.error, EngineError)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "API key"),
        (["--port", "70000"], "--port"),
        (["--chat-template", "/no/such/file"], "Cannot read"),
    ],
)
def test_bad_flags_are_reported_before_the_model_is_looked_for(flags, words):
    with pytest.raises(SystemExit, match=words):
        main(["serve", "./no-such-model", "--port", "0", *flags])


def test_a_port_is_taken_even_while_its_server_loads():
    with reserve_port("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SystemExit, match=f"Port {port} on 127.0.0.1 is taken"):
            main(["serve", "./no-such-model", "--port", str(port)])
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_a_port_can_be_used_again_at_once(llm):
    with Running(Borrowed(llm)) as server:
        server.fetch("/health", None, {"Connection": "close"})
    with reserve_port("127.0.0.1", server.port), pytest.raises(OptionError, match="taken"):
        reserve_port("127.0.0.1", server.port)


def test_an_empty_key_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_API_KEY", "")
    with pytest.raises(SystemExit, match="API key"):
        main(["serve", "./no-such-model", "--port", "0"])


def test_a_speech_model_asks_for_its_extra_before_it_loads(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"num_mel_bins": 80}')
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SystemExit, match="Serving a speech model needs the 'audio' extra"):
        main(["serve", str(tmp_path), "--port", "0"])


_MORTAL = """
import signal, sys
from autodeploy.cli import main
from autodeploy.runtime.delivery import Delivery
signal.signal(signal.SIGUSR1, lambda *_: delattr(Delivery, "deliver"))
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGUSR1], ids=["drains", "engine dies"])
def test_the_command_prints_a_curl_line_that_works_and_exits_as_it_should(llama_folder, tmp_path, ending):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }}")
    command = [sys.executable, "-c", _MORTAL, "serve", llama_folder, "--port", "0", "--chat-template", template]
    environment = os.environ | {"AUTODEPLOY_API_KEY": KEY}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--served-model-name", "it's"], env=environment, **pipes) as process:
        try:
            ready, curl = process.stdout.readline(), process.stdout.readline()
            assert ready.startswith("it's is ready at http://127.0.0.1:"), process.stderr.read()
            reply = json.loads(subprocess.run(curl, shell=True, env=environment, check=True, **pipes).stdout)
            assert reply["model"] == "it's" and reply["usage"]["prompt_tokens"] == 2

            client = openai.OpenAI(base_url=ready.split()[-1], api_key=KEY, max_retries=0)
            fields = {"model": "it's", "prompt": "a", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(**fields, stream=True)
            process.send_signal(ending)
            if ending == signal.SIGTERM:
                assert list(stream)[-1].choices[0].finish_reason == "length"
            else:
                with pytest.raises(openai.InternalServerError, match="engine failed"):
                    client.completions.create(**fields)
            output = "".join(process.communicate(timeout=PATIENCE_S))
        finally:
            process.kill()
    assert process.returncode == (0 if ending == signal.SIGTERM else 1)
    assert KEY not in ready + curl + output and "Traceback" not in output


@pytest.mark.slow
def test_under_torchrun_rank_0_serves_and_drains(llama_folder):
    with reserve_port("127.0.0.1", 0) as first, reserve_port("127.0.0.1", 0) as second:
        master, port = (str(listener.getsockname()[1]) for listener in (first, second))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", master]
    command = [*launcher, "--master-addr", "127.0.0.1", "-m", "autodeploy", "serve", llama_folder, "--port", port]
    with subprocess.Popen([*command, "--tp", "2"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "is ready" in process.stdout.readline()
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            fields = {"model": str(llama_folder), "prompt": "a", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(**fields, stream=True)
        finally:
            process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
