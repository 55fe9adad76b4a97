"""Other projects' clients against real servers and real models. CI installs those that are not in `dev` last."""

import json
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.engines import eventually
from support.servers import NAME, Borrowed, Running
from support.speech import RATE, SENTENCES, clip, encoded, words
from support.triton_server import triton_server

pytestmark = [pytest.mark.slow, pytest.mark.hub]
ROOT = Path(__file__).parents[2]
SAID = SENTENCES[12]


def in_a_row_and_at_once(ask):
    with ThreadPoolExecutor(3) as pool:
        return [*map(ask, range(10)), *pool.map(ask, range(3))]


def test_openai_and_whisper_live_get_their_text_piece_by_piece(request, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyaudio", types.ModuleType("pyaudio"))  # for a microphone
    whisper_live = pytest.importorskip("whisper_live.client")

    def upload(index):
        *deltas, done = server.client.audio.transcriptions.create(model=NAME, file=encoded(clip(SAID)), stream=True)
        assert "".join(event.delta for event in deltas) == done.text
        return len(deltas), done.text

    def speak(index):
        partial, errors, samples = [], [], clip(SAID)
        hooks = {"on_partial_transcript": lambda text, _: partial.append(text), "on_error": errors.append}
        with whisper_live.StreamingTranscriptionClient("127.0.0.1", f"{server.port}/?token=key", **hooks) as client:
            client.send_array(samples[: 2 * RATE])
            eventually(lambda: partial)
            client.send_array(samples[2 * RATE :])
            client.close(timeout=120)
        assert all(getattr(error, "status_code", None) == 1000 for error in errors)  # it reports every close
        client._client.write_srt_file(path := tmp_path / f"{id(client)}.srt")
        assert path.read_text().count("-->") == len(client.transcript)
        return len(partial), "".join(segment["text"] for segment in client.transcript)

    with Running(Borrowed(request.getfixturevalue("whisper")), api_key="key") as server:
        for count, text in [*in_a_row_and_at_once(upload), *in_a_row_and_at_once(speak)]:
            assert count > 1 and words(text) == words(SAID)


@pytest.mark.oldest
def test_tritonclient_streams_from_the_example_models(tmp_path):
    if not (name := os.environ.get("TRITON_SERVER_ENV")):
        pytest.skip("needs TRITON_SERVER_ENV, an environment with nvidia-pytriton and NumPy 1")
    (wav := tmp_path / "a.wav").write_bytes(encoded(clip(SAID)))
    with triton_server(environment := Path(name).absolute(), ROOT / "examples/triton", tmp_path) as url:
        command = [environment / "bin/python", "-P", ROOT / "tests/support/triton_requests.py", url, wav]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr + (tmp_path / "log").read_text()
        example = [ROOT / "examples/triton_client.py", url, "--text", "The capital of France is", "--audio", wav]
        printed = subprocess.check_output([environment / "bin/python", *example], text=True)
        assert printed.startswith(" Paris") and SAID in printed
    # The server itself can fail to unload a model after a cancelled stream, which only the other one has had.
    assert "successfully unloaded 'whisper'" in (tmp_path / "log").read_text()
    report = json.loads(run.stdout)
    for kind, expected in (("text", " Paris"), ("audio", SAID)):
        [whole], row = report[kind]["whole"], report[kind]["row"]
        assert whole.startswith(expected) and [one["details"]["text"] for one in row] == [whole] * 10
        for pieces in [*(one["pieces"] for one in row), *report[kind]["at_once"]]:
            assert len(pieces) > 2 and "".join(pieces) == whole
    assert "".join(report["samples"]) == SAID and "".join(report["choice"]) == " Lyon"
    assert "".join(report["after_cancel"]) == report["text"]["whole"][0]
    reasons = ["Did you mean 'max_tokens'", "JSON", "exactly one", "does not take audio", "not audio"]
    assert all(reason in error for reason, error in zip(reasons, report["errors"], strict=True)), report["errors"]
