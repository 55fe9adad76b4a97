import importlib.util

import numpy as np
import pytest
import torch

from autodeploy import UnsupportedModelError
from autodeploy import custom_ops as ops
from autodeploy.check import check
from autodeploy.custom_ops.flashinfer import Kind, Planner, Sizes, is_proven_release, unsupported
from autodeploy.custom_ops.flashinfer.planner import Runs
from autodeploy.custom_ops.triton import KERNELS, Launcher
from autodeploy.custom_ops.triton.attention import Delegate
from support.engines import exactly, random_prompts, small_model, start
from support.kernels import DEVICE, TARGETS, assert_close, paged_case, randn, rotary_tables, widened

needs_flashinfer = pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="needs the flashinfer extra")
MIXED = [(300, 1), (9, 1), (0, 7), (75, 140)]


def host_step(step):
    num_singles = int(step.counts[0]) if len(step.tiles) else None
    return step.positions.cpu().numpy(), step.rows.cpu().numpy(), num_singles


def assert_equals_reference(args, options, delegate, target):
    live, expected = args[5].rows > 0, ops.paged_attention(*widened(args), **widened(options))
    got = KERNELS[ops.paged_attention](Launcher(target, DEVICE), *args, **options, delegate=delegate)
    assert_close(got[0, live], expected[0, live], args[0].dtype)
    assert got.isfinite().all()


@pytest.mark.parametrize("takes_singles", [False, True])
@pytest.mark.parametrize("window", [None, 8])
def test_a_delegate_gets_finished_queries_and_the_pages_in_view(takes_singles, window):
    args = paged_case(MIXED, torch.float32, padding=2, window=window)
    table = args[5].page_table[0]

    def attend(q, k_cache, v_cache, out):
        for runs in Runs.split(*host_step(args[5]))[not takes_singles :]:
            places, counts = runs.pages(window, 4, table.shape[1])
            for index, own in enumerate(np.split(places, counts.cumsum()[:-1])):
                tokens, length = slice(*runs.bounds[index : index + 2]), 4 * len(own) - -runs.lengths[index] % 4
                k, v = (
                    x[table.flatten()[own].long()].transpose(1, 2).flatten(0, 1)[:length] for x in (k_cache, v_cache)
                )
                whole = torch.cat((q.new_zeros(length - len(q[tokens]), *q.shape[1:]), q[tokens]))
                result = ops.attention(whole[None], k[None].nan_to_num(), v[None].nan_to_num(), 0.25, True, window)
                out[tokens] = result[0, -len(q[tokens]) :]

    options = {"q_norm": randn(16), "k_norm": randn(16), "norm_eps": 0.1, **rotary_tables(301, 16, torch.float32)}
    assert_equals_reference(args, options, Delegate(attend, takes_singles), TARGETS[0])


@pytest.mark.parametrize(
    ("runs", "long"), [([(0, 8000)], True), ([(30_000, 200)], True), ([(0, 128)] * 64, False), ([(3000, 20)], False)]
)
def test_only_long_prompts_are_worth_delegating(runs, long):
    positions = np.concatenate([np.arange(cached, cached + new) for cached, new in runs])
    rows = np.arange(1, len(runs) + 1).repeat([new for _, new in runs])
    assert Runs.split(positions, rows, 0)[1].are_long() == long


@pytest.mark.parametrize(
    ("dtype", "size", "extra", "reason"),
    [
        (torch.float32, 128, {}, "float32"),
        (torch.float16, 80, {}, "80"),
        (torch.float16, 128, {"sinks": torch.zeros(1)}, "sinks"),
    ],
)
def test_what_it_cannot_run_has_a_reason(dtype, size, extra, reason):
    args = dict.fromkeys("qkv", torch.empty(1, 1, 1, size, dtype=dtype)) | {"group": 0, "scale": 1.0}
    assert reason in unsupported(args | extra)


@pytest.mark.parametrize(("version", "proven"), [("0.6.18.post1", True), ("0.7.8", False)])
def test_only_a_release_that_has_been_run_is_a_default(version, proven, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"flashinfer-python": version}.get)
    assert is_proven_release() == proven


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.capability))
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (40, 1.0)], ids=["plain", "window_softcap"])
def test_flashinfer_equals_the_reference(target, window, softcap):
    kind = Kind(0, 8, 2, 128, torch.bfloat16, 128**-0.5, window, softcap)
    for everything in (True, False):
        planner = Planner([kind], Sizes(16, 303), target, DEVICE, everything)
        for sequences in ([(9000, 1)], [(200, 1)] * 300, MIXED, [(3000, 1), (0, 700), (7000, 900)]):
            args = paged_case(sequences, kind.dtype, 8, 2, 128, page_size=16, padding=3)
            args[8] = window
            planner(*host_step(args[5]), args[5].page_table)
            assert planner.delegates or not (everything or sequences[-1] == (7000, 900))
            options = {"softcap": softcap, **rotary_tables(9001, 128, kind.dtype)}
            assert_equals_reference(args, options, planner.delegates.get(kind), target)


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize("backend", ["flashinfer", "triton+flashinfer"])
def test_check_passes_with_graphs(backend, tmp_path, monkeypatch):
    plan, roles = Planner._plan, []
    monkeypatch.setattr(Planner, "_plan", lambda *args: roles.append((args[2], max(args[3].lengths))) or plan(*args))
    small_model("qwen3", head_dim=128, max_position_embeddings=8192).save_pretrained(tmp_path)
    options = {"dtype": "bfloat16", "attn_backend": backend, "max_batch_size": 16, "max_num_tokens": 2048}
    assert check(tmp_path, prompt_length=5000, verbose=False, **options).passed
    assert any(role == "prompts" and length > 4000 for role, length in roles)
    if TARGETS[0].capability == 90:  # it is built now, so the default uses it
        with start(str(tmp_path), dtype="bfloat16", max_batch_size=2) as llm:
            assert llm.options.attn_backend == "triton+flashinfer"
            assert len(llm.generate(random_prompts(5000), exactly(2))[0].outputs[0].token_ids) == 2


@pytest.mark.gpu
@needs_flashinfer
def test_it_is_refused_for_a_model_that_it_cannot_run():
    with pytest.raises(UnsupportedModelError, match=r"FlashInfer takes .* attn_backend='triton'"):
        start(small_model("llama"), attn_backend="flashinfer")
