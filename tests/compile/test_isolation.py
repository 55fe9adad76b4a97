"""Compiling is unaffected by what its caller, or another thread, is doing."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autodeploy.compile.cache import compile_models
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.progress import Phases
from support.engines import small_model


@pytest.fixture(scope="module")
def source():
    return ModelSource(small_model("llama", num_hidden_layers=1))


def compiled(source):
    (model,) = compile_models(source, open_weights(source), Phases(False))
    return str(model.body), str(model.head), model.recipes


def test_two_threads_with_torchs_modes_on_compile_what_one_does(source):
    def in_modes(_):
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            return compiled(source)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(in_modes, range(2))) == [compiled(source)] * 2
    assert gc.isenabled()
