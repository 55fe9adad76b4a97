"""What only a GPU shows: graphs, memory, smaller cards' kernels and device faults."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autodeploy.check import check
from autodeploy.custom_ops.triton import Target
from autodeploy.options import COMPILE_BACKENDS
from support.engines import assert_follows, exactly, random_prompts, small_model, start
from support.kernels import A10

pytestmark = pytest.mark.gpu
SMALL = {"max_batch_size": 8, "max_num_tokens": 32}


def run_script(code, *wrapper, **environment):
    tests = Path(__file__).parent
    environment = os.environ | environment | {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    command = [*wrapper, sys.executable, "-c", f"from support.engines import *\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "options",
    [
        {"attn_backend": "torch"},
        {"cuda_graph_config": {"batch_sizes": [2]}},
        *({"compile_backend": b} for b in COMPILE_BACKENDS),
    ],
    ids=str,
)
def test_every_backend(options):
    model = small_model("gemma2")
    with start(model, **SMALL, **options) as llm:
        assert_follows(model, llm)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("card", [None, A10], ids=["own", "a10"])
def test_check_passes_in_16_bits(model_type, card, tmp_path, monkeypatch):
    if card:
        monkeypatch.setattr(Target, "of", lambda device: card)
    small_model(model_type).save_pretrained(tmp_path)
    assert check(tmp_path, dtype="bfloat16", verbose=False, max_batch_size=16, max_num_tokens=128).passed


def test_engines_give_their_memory_back():
    model, allocated = small_model("llama"), []
    gc.disable()
    try:
        for _ in range(5):
            with start(model, **SMALL, kv_cache_config={"max_tokens": 2**18}) as llm:
                llm.generate(random_prompts(9), exactly(3, repetition_penalty=1.2, logprobs=1))
                in_use = torch.cuda.memory_allocated()
            allocated.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert in_use - allocated[-1] >= 2**27, (in_use, allocated)
    assert allocated[-1] <= allocated[0], allocated


def test_a_device_fault_fails_every_request_with_its_cause():
    result = run_script(f"""
from autodeploy import EngineError
llm = start(small_model("llama"), **{SMALL})
def fault(request_id, logits, *rest):
    logits.take(torch.tensor([10**9], device=logits.device))
    return logits
handles = [llm.generate_async([5], exactly(200, logits_processor=edit)) for edit in (None, fault, None)]
for call in (*(handle.result for handle in handles), lambda: llm.generate([5])):
    try:
        call()
    except EngineError as error:
        print("RAISED", error)
llm.shutdown()
print("ENDED")
""")
    raised = [line for line in result.stdout.splitlines() if line.startswith("RAISED")]
    assert len(raised) == 4 and all("device-side assert" in line for line in raised), (raised, result.stderr[-2000:])
    assert "ENDED" in result.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("backend", ["torch-opt", "torch-simple"])
def test_a_padded_run_touches_only_its_own_memory(backend):
    """Without graphs, torch's allocator can be off, and then each tensor has exact bounds."""
    code = f"""
options = dict(dtype="bfloat16", compile_backend="{backend}", max_batch_size=8, max_num_tokens=64)
with start(small_model("qwen3_moe"), kv_cache_config=dict(max_tokens=320), cuda_graph_config={{}}, **options) as llm:
    params = [exactly(3 + 2 * n, temperature=n % 2, top_p=0.9, top_k=20) for n in range(7)]
    print("TOKENS", sum(map(len, token_ids(llm.generate(random_prompts(3, 1, 17, 130, 9, 2, 33), params)))))
"""
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if backend == "torch-simple" else {}
    result = run_script(code, "compute-sanitizer", "--error-exitcode=9", **uncached)
    assert "TOKENS 63" in result.stdout and result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
