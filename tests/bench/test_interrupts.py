import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from bench.scripted import STALL

_MAIN = "import signal, autodeploy.cli as cli; signal.signal(signal.SIGINT, signal.default_int_handler); cli.main()"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def stalled_benchmark(workspace, hang):
    """Gives the command's process once its first backend is stuck. Afterwards, none that it started may be left."""
    (workspace / "config.yaml").write_text(f"stall_file: stalled\nhang: {hang}")
    arguments = "bench --model model throughput --dataset data.jsonl --backend scripted,other --concurrency 1,2"
    arguments += " --warmup 0 --config config.yaml --report_json report.json"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(workspace)}
    with subprocess.Popen(
        [sys.executable, "-c", _MAIN, *arguments.split()], env=env, stdout=subprocess.PIPE
    ) as process:
        try:
            wait_until((workspace / "stalled").exists)
            yield process
        finally:
            process.kill()
    wait_until(lambda: all(is_gone(int(pid)) for pid in (workspace / "stalled").read_text().split()))


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interrupt_reports_what_finished(workspace, dataset, number):
    dataset(50, 50, STALL, 50)
    with stalled_benchmark(workspace, hang=False) as process:
        process.send_signal(number)
        output = process.communicate(timeout=60)[0].decode()
    report = json.loads((workspace / "report.json").read_text())
    assert process.returncode == 130 and "PARTIAL" in output
    assert report["status"]["partial"] and not report["valid"]
    assert (report["status"]["requests"]["ok"], report["status"]["requests"]["unfinished"]) == (2, 2)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_engine_that_is_loading_ends_with_its_workers(workspace, dataset, number, status):
    dataset(50)
    with stalled_benchmark(workspace, hang=True) as process:
        process.send_signal(number)
        assert process.wait(60) == status
