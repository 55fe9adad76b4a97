"""Real servers on loopback, over a tiny model that can be told what to say."""

import contextlib
import dataclasses
import http.client
import json
import socket
import threading

import openai
from transformers import PreTrainedTokenizerFast

from autodeploy.serve.app import create_app
from autodeploy.serve.port import reserve_port
from autodeploy.serve.server import Server
from autodeploy.serve.service import Service
from autodeploy.serve.settings import Settings
from support import vocabularies
from support.engines import PATIENCE_S, eventually, saying, small_model

NAME = "org/tiny"
HI = [{"role": "user", "content": "the cat"}]


def chat_model():
    return small_model("llama", vocab_size=vocabularies.SIZE + 16, max_position_embeddings=2048, eos_token_id=2)


def chat_tokenizer(template=vocabularies.CHAT_TEMPLATE):
    """With marks of the three kinds: special, added, and (like `<tool_call>`) spelled with ordinary tokens."""
    backend = vocabularies.byte_level().backend_tokenizer
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["[CALLS]"], special_tokens=True)
    return tokenizer


class Borrowed:
    """An engine that a server cannot shut down, and whose requests all get `processor`."""

    def __init__(self, llm):
        self._llm, self.processor, self.submitted = llm, None, []

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def generate_async(self, prompt, params, streaming):
        self.submitted = [*self.submitted[-7:], (prompt, params)]
        params = dataclasses.replace(params, logits_processor=self.processor)
        return self._llm.generate_async(prompt, params, streaming)

    def shutdown(self):
        pass


class Running:
    def __init__(self, llm, defaults=None, **settings):
        self.llm, self.listener, ready = llm, reserve_port("127.0.0.1", 0), threading.Event()
        self.service, self.port = (
            Service(llm, Settings(NAME, **settings), defaults or {}),
            self.listener.getsockname()[1],
        )
        self.server, self.error = Server(create_app(self.service), self.service, ready.set), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.options = {"base_url": f"{self.url}/v1", "api_key": settings.get("api_key", "none"), "max_retries": 0}
        self.client = openai.OpenAI(**self.options, timeout=PATIENCE_S)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        assert ready.wait(PATIENCE_S)

    def _run(self):
        try:
            self.server.serve_on(self.listener)
        except Exception as error:
            self.error = error

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.server.handle_exit(0, None)
        self.join()

    def join(self):
        self.thread.join(PATIENCE_S)
        assert not self.thread.is_alive()

    def say(self, text):
        """From now on, the model generates `text` and ends."""
        self.llm.processor = saying([*self.llm.tokenizer.encode(text, add_special_tokens=False), vocabularies.EOS])

    def chat(self, messages=HI, **fields):
        return self.client.chat.completions.create(model=NAME, messages=messages, **fields)

    def complete(self, prompt="the cat", **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, **fields)

    def fetch(self, path, body=None, headers=None):
        """The status and the text of a GET or, with a body, a POST."""
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)) as connection:
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request("GET" if data is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def message(self, body, path="/v1/completions"):
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {self.options['api_key']}\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()

    def send(self, body, path="/v1/completions", receive_buffer=None):
        """A socket with a request on its way, of which nothing has been read."""
        connection = socket.socket()
        connection.settimeout(PATIENCE_S)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(self.message(body, path))
        return connection

    def metric(self, name, **labels):
        return self.service.metrics.registry.get_sample_value(f"autodeploy_{name}", labels) or 0

    def assert_drains(self):
        """Soon, no request or page is left."""
        names = ("sequences_admitted", "sequences_running", "sequences_waiting", "cache_pages_in_use")
        eventually(lambda: not any(self.metric(name) for name in names))


def gathered(chunks):
    """A chat stream's choices and usage, in the form of `summary`."""
    choices, usage = {}, None
    for chunk in chunks:
        usage = chunk.usage or usage
        for choice in chunk.choices:
            assert (choice.delta.role == "assistant") == (choice.index not in choices)
            content, reasoning, calls, reason = choices.get(choice.index, ("", "", [], None))
            assert reason is None
            for call in choice.delta.tool_calls or ():
                assert bool(call.id) == bool(call.function.name) == (call.index == len(calls))
                name, arguments = (call.function.name, "") if call.id else calls.pop()
                calls.append((name, arguments + call.function.arguments))
            reasoning += getattr(choice.delta, "reasoning_content", "")
            choices[choice.index] = content + (choice.delta.content or ""), reasoning, calls, choice.finish_reason
    return [choices[index] for index in range(len(choices))], (usage.prompt_tokens, usage.completion_tokens)


def summary(reply):
    """Each choice's content, reasoning, calls and finish reason; and the tokens in and out."""
    choices = [
        (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in reply.choices
    ]
    return choices, (reply.usage.prompt_tokens, reply.usage.completion_tokens)


def both_ways(server, **fields):
    """The choices of a chat request, which are the same streamed and whole, as is its usage."""
    whole = summary(server.chat(**fields))
    assert gathered(server.chat(**fields, stream=True, stream_options={"include_usage": True})) == whole
    return whole[0]
