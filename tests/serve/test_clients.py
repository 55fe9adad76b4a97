"""Other projects' tools against a real server. They need the `clients` extra, which CI installs last."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support.chat_templates import TAGGED
from support.engines import TOLERANCE, start
from support.servers import NAME, Running, chat_model, chat_tokenizer

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"text": "the cat sat on", "choices": ["the mat", "the café", "日本 🙃"], "answer": 0},
    {"text": "stop", "choices": ["here", "and the cat sat on the naïve mat", "ok"], "answer": 2},
    {"text": "ok 🙂\nthe " * 30 + "cat", "choices": ["sat", "a", "語"], "answer": 1},
    {"text": "The United States of", "choices": ["America", "Europe", "the Union"], "answer": 0},
]


@pytest.mark.hub
def test_lm_evaluation_harness_gets_the_log_likelihoods_of_its_own_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    lm_eval, name = pytest.importorskip("lm_eval"), "openai-community/gpt2"
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"}

    def scores(backend, **arguments):
        options = {"tasks": [dict(task)], "task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        samples = lm_eval.simple_evaluate(backend, arguments, batch_size=2, **options)["samples"]["local"]
        return np.array([sample["filtered_resps"] for sample in samples], float)

    reference = scores("hf", pretrained=name, dtype="float32", device="cpu")
    with start(name) as llm, Running(llm) as server:
        ours = scores("local-completions", model=NAME, tokenizer=name, base_url=f"{server.url}/v1/completions")
    assert reference.shape == (4, 3, 2) and 0 < reference[..., 1].sum() < 12  # the second column: is it greedy?
    np.testing.assert_allclose(ours, reference, rtol=0, atol=TOLERANCE)


def test_schemathesis_finds_no_server_error(tmp_path):
    pytest.importorskip("schemathesis")
    with (
        start(chat_model(), tokenizer=chat_tokenizer(TAGGED), max_seq_len=256) as llm,
        Running(llm, {"max_tokens": 4}, max_queue=64) as server,
    ):
        (config := tmp_path / "schemathesis.toml").write_text("")
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
        options = ["--checks", "not_a_server_error", "--max-examples", "100", "--seed", "0"]
        run = subprocess.run(
            [*command, "--config-file", config, "run", f"{server.url}/openapi.json", *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        server.assert_drains()
        for route in ("/v1/completions", "/v1/chat/completions"):
            assert server.metric("http_responses_total", route=route, status="200") > 10
