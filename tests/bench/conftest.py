import json
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from bench.mock_server import MockServer

from autodeploy.bench.backends import GROUP
from autodeploy.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "bench_backend"


@pytest.fixture
def server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder. It holds `model`, a config alone, and registers the scripted and example backends."""
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"][GROUP]
    points |= dict.fromkeys(["scripted", "other"], "bench.scripted:Scripted") | {"broken": "no_such_engine:Backend"}
    (info := tmp_path / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{GROUP}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"vocab_size": 100, "bos_token_id": 1, "eos_token_id": [2, 3]}')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def dataset(workspace):
    """Writes data.jsonl, with a request for each first id."""

    def write(*first_ids):
        lines = [
            {"task_id": i, "input_ids": [first] + [60 + i] * 30, "output_tokens": 4}
            for i, first in enumerate(first_ids)
        ]
        (workspace / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))

    return write


@pytest.fixture
def bench(workspace, capfd):
    """Runs `autodeploy bench`. Gives its exit status or error message, its output, and report.json."""

    def run(arguments, model="model"):
        with pytest.raises(SystemExit) as ended:
            main(["bench", "--model", str(model), *arguments.split()])
        path, captured = workspace / "report.json", capfd.readouterr()
        report = json.loads(path.read_text()) if path.exists() else None
        return SimpleNamespace(code=ended.value.code, out=captured.out, err=captured.err, report=report)

    return run
