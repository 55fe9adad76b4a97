"""Runs the docs' Python and shell examples, page by page and in order, and follows their links.

One rule makes that cheap: a page runs in a folder where each name in `STAND_INS` is a tiny model with random weights.
Its Python may assume `LLM`, a `model`, and an exported `gm` with its `inputs`.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from string import Template

import pytest
import torch
import typer

import autodeploy
from autodeploy.cli import app, main
from autodeploy.serve import launch
from support import markdown, vocabularies
from support.engines import PATIENCE_S, eventually, small_model
from support.markdown import PAGES, ROOT
from support.speech import SENTENCES, WHISPER, clip, encoded

STAND_INS = {
    "llama": r"MODEL|my-model|(?:HuggingFaceTB|meta-llama|nvidia)/[\w.-]+",
    "qwen3_moe": r"Qwen/[\w.-]+",
}
NOT_RUN = {  # but the flags of an `autodeploy` command are still parsed
    "./run pytest": "it is this",
    "tests/census.py": "it takes minutes, or rewrites a page",
    "--model llama-3.1-8b": "it needs a GPU",
    "--backend openai": "it needs a GPU",
    "torchrun --nnodes 2": "it needs two machines with GPUs: see distributed/test_torchrun.py",
    "lm_eval ": "it downloads a data set: see serve/test_clients.py",
    "TranscriptionClient(": "it needs a microphone: see audio/test_clients.py",
    "tritonserver ": "it needs that server: see audio/test_clients.py",
    "triton_client.py": "audio/test_clients.py runs it",
}
PORT = "8000"


def is_run(code):
    return not any(text in code for text in NOT_RUN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in markdown.links(page):
        path, _, anchor = link.partition("#")
        if "://" not in link:
            assert (target := page.parent / path if path else page).exists(), link
            assert not anchor or anchor in markdown.anchors(target), link


def test_each_example_that_is_not_run_exists():
    code = "".join(block[-1] for page in PAGES for block in markdown.blocks(page, "python", "sh"))
    assert [text for text in NOT_RUN if text not in code] == []
    assert not any(markdown.blocks(page, "py", "bash", "shell", "console") for page in PAGES), "Use python or sh."


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder for each type. They are wide enough for eight ranks, and for groups of 128."""
    sizes = {"vocab_size": vocabularies.SIZE, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8}
    folders = {model_type: tmp_path_factory.mktemp(model_type) for model_type in STAND_INS}
    for model_type, folder in folders.items():
        small_model(model_type, **sizes, max_position_embeddings=8192, eos_token_id=2).save_pretrained(folder)
        vocabularies.byte_level().save_pretrained(folder)
    return folders


class Reader:
    """Follows one page in the current folder. A server runs until the page ends, on a free port for 8000."""

    def __init__(self, page, stack, monkeypatch):
        self._page, self._stack, self._monkeypatch = page, stack, monkeypatch
        self._names, self._variables, self._port = {"LLM": self._start, "model": "MODEL"}, {}, None
        monkeypatch.setattr(autodeploy, "LLM", self._start)

    def python(self, code, lines_above):
        if re.search(r"\bgm\b", code) and not re.search(r"\bgm = ", code):
            self._names |= {"gm": autodeploy.export("MODEL"), "inputs": (torch.arange(5)[None],) * 2}
        if PORT in code:
            self._port = self._port or self._stack.enter_context(self._serving(["serve", WHISPER]))
            code = code.replace(PORT, self._port)
        exec(compile("\n" * lines_above + code, self._page, "exec"), self._names)

    def shell(self, line):
        match shlex.split(Template(line).safe_substitute(self._variables).removeprefix("./run "), comments=True):
            case [setting] if "=" in setting:
                self._variables.update([setting.split("=")])
            case ["autodeploy", *arguments] if not is_run(line):
                parse(typer.main.get_command(app), arguments)
            case words if not words or not is_run(line):
                pass
            case ["autodeploy", "serve", *arguments]:
                self._port = self._stack.enter_context(self._serving(["serve", *arguments]))
            case ["autodeploy", *arguments]:
                run(arguments)
            case ["pip", "install", example] if example.startswith("./examples/"):
                shutil.copytree(ROOT / example, example)
                subprocess.run([sys.executable, "-m", *f"pip install --no-deps -t site {example}".split()], check=True)
                self._monkeypatch.syspath_prepend(os.path.abspath("site"))
            case ["echo", *_]:
                subprocess.run(line, shell=True, check=True)
            case _:
                pytest.fail(f"Teach this test to run `{line}`, or give the reason in NOT_RUN.")

    def _start(self, *arguments, **options):
        return self._stack.enter_context(launch.LLM(*arguments, **options))

    @contextmanager
    def _serving(self, arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        servers, original = [], launch.Server
        thread = threading.Thread(target=run, args=([*arguments, "--port", port],), daemon=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "Server", lambda *given: servers.append(original(*given)) or servers[0])
            patch.setattr(launch, "_tune_process", lambda: None)
            thread.start()
            while thread.is_alive() and not servers:
                thread.join(0.05)
        eventually(lambda: servers[0].started)
        try:
            yield port
        finally:
            servers[0].handle_exit(0, None)
            thread.join(PATIENCE_S)


def run(arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert not ended.value.code


def parse(command, arguments):
    """A group's flags come before the name of its command."""
    inner = getattr(command, "commands", {})
    end = next((index for index, word in enumerate(arguments) if word in inner), None)
    if end != 0:
        command.make_context("autodeploy", arguments[:end])
    if end is not None:
        parse(inner[arguments[end]], arguments[end + 1 :])


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if markdown.blocks(page, "python", "sh")], ids=lambda x: x.name
)
def test_examples_run(page, stand_ins, workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for model_type, pattern in STAND_INS.items():
        for name in set(re.findall(pattern, f"{text} MODEL")):
            shutil.copytree(stand_ins[model_type], name)
    if "talk.mp3" in text and WHISPER in "".join(block[-1] for block in markdown.blocks(page, "python", "sh")):
        (tmp_path / "talk.mp3").write_bytes(encoded(clip(SENTENCES[0]), "mp3", "mp3"))
    for *_, settings in markdown.blocks(page, "yaml") if "engine.yaml" in text else ():
        (tmp_path / "engine.yaml").write_text(settings)

    with ExitStack() as stack:
        reader = Reader(page, stack, monkeypatch)
        for language, lines_above, code in markdown.blocks(page, "python", "sh"):
            if language == "sh":
                for line in code.replace("\\\n", " ").splitlines():
                    reader.shell(line)
            elif is_run(code):
                reader.python(code, lines_above)
