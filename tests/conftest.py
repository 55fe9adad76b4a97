import os
import shutil
import signal

import pytest
import torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported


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
