import subprocess
from types import SimpleNamespace

import pytest

from autodeploy.distributed import local
from support.ranks import ForkedWorker, is_gone


@pytest.fixture
def workers(monkeypatch):
    """The process of each worker that the test starts. They start in no time, and none may outlive the test."""
    started = []

    def start(*arguments, **options):
        started.append(ForkedWorker(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(local, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))
    yield started
    assert all(is_gone(worker.pid) for worker in started)
