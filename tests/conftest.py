import gc
import logging
import os
import shutil
import signal
import subprocess
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
    if find_spec("triton"):
        from support import interpreter

        interpreter.skip_idle_work()
        interpreter.keep_comparisons_boolean()


def pytest_configure(config):
    from autodeploy.frontend.hub import bound_hub_timeouts

    bound_hub_timeouts()  # for the references that transformers downloads
    gc.set_threshold(50_000)  # importing and tracing make millions of objects, and little garbage
    # With pytest's handler on this logger, torch would record a stack for each tensor that it traces.
    logging.getLogger("torch.__trace").addHandler = lambda handler: None
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"  # keeps a file's tests, and so its engines, on one worker
    if count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # threads beyond the cores only spin
        torch.set_num_threads(max(1, min(torch.get_num_threads(), os.cpu_count() // count)))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    os.environ["AUTODEPLOY_CACHE"] = str(tmp_path_factory.mktemp("compile-cache"))


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """A saved two-layer model with a tokenizer. Tests that edit it take `own_llama_folder`."""
    from support.engines import save_small_llama

    folder = tmp_path_factory.mktemp("llama")
    save_small_llama(folder)
    return folder


@pytest.fixture
def own_llama_folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "llama")


@pytest.fixture
def workers(monkeypatch):
    """The process of each worker that the test starts. They start in no time, and none may outlive the test."""
    from autodeploy.distributed import local
    from support.ranks import ForkedWorker, is_gone

    started = []

    def start(*arguments, **options):
        started.append(ForkedWorker(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(local, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))
    yield started
    assert all(is_gone(worker.pid) for worker in started)
