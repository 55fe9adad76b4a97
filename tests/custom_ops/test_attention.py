import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.quantised import FP8
from autodeploy.custom_ops.triton import KERNELS, Launcher, unsupported
from support.kernels import A10, DEVICE, DTYPES, TARGETS, assert_close, paged_case, randn, rotary_tables, widened

STEPS = {
    "decode": [(0, 1), (5, 1), (70, 1)],
    "split": [(700, 1), (40, 1)],
    "mixed": [(300, 1), (9, 1), (0, 7), (75, 140)],
    "short": [(9, 1), (400, 4), (0, 2)],
}


def check(args, dtype, **options):
    live = args[5].rows > 0
    wide = widened(args)
    expected = ops.paged_attention(*wide, **widened(options))
    for target in TARGETS:
        launch, caches = Launcher(target, DEVICE), [cache.clone() for cache in args[3:5]]
        got = KERNELS[ops.paged_attention](launch, *args[:3], *caches, *args[5:], **options)
        assert_close(got[0, live], expected[0, live], dtype)
        assert got.isfinite().all() and not launch.counters.any()
        for cache, reference in zip(caches, wide[3:5], strict=True):
            assert torch.equal(cache[1:].isnan(), reference[1:].isnan())
            assert_close(cache[1:].nan_to_num(), reference[1:].nan_to_num(), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("form", ["plain", "window", "norm_rope", "odd_sizes"])
def test_kernels_equal_the_reference(dtype, step, form):
    sizes, options = {"heads": 2, "kv_heads": 1}, {}
    if form == "window":
        sizes["window"] = 300 if step in ("split", "short") else 8
        options = {"softcap": 1.0, "sinks": randn(2, dtype=dtype)}
    elif form == "norm_rope":
        sizes |= {"heads": 4, "kv_heads": 2, "page_size": 64}
        norms = {name: 1 + randn(16, dtype=dtype, scale=0.1) for name in ("q_norm", "k_norm")}
        options = {**norms, "norm_eps": 0.1, **rotary_tables(701, 16, dtype)}
    elif form == "odd_sizes":
        sizes = {"heads": 3, "kv_heads": 1, "size": 40, "value_size": 24, "page_size": 3}
        options = {"interleaved": step != "split", **rotary_tables(701, 12, dtype)}
    check(paged_case(STEPS[step], dtype, padding=step != "split", **sizes), dtype, **options)


@pytest.mark.parametrize("window", [None, 600])
def test_long_contexts_are_cut(window):
    lengths = (900, 0, 3, 64, 31, 620, 0)
    args = paged_case([(n, 1) for n in lengths], torch.float32, heads=4, kv_heads=4, padding=2, window=window)
    check(args, torch.float32)


def test_too_many_sequences_to_cut():
    check(paged_case([(2, 1)] * 257, torch.float32, heads=1, kv_heads=1), torch.float32)


@pytest.mark.parametrize("count", [2, 7])
def test_more_tiles_than_programs(count):
    check(paged_case([(3, count)] * 20, torch.float32, heads=1, kv_heads=1), torch.float32)


def test_a_short_run_in_several_blocks_and_pieces():
    """Some of its queries see no key of the last piece."""
    check(paged_case([(250, 11)], torch.float32, heads=3, kv_heads=1), torch.float32)


@pytest.mark.parametrize("window", [None, 8])
def test_the_reference_equals_attention_over_the_whole_sequence(window):
    q, k, v, *rest = paged_case([(0, 150)], torch.float32, window=window)
    expected = ops.attention(q, k, v, 0.25, True, window)
    torch.testing.assert_close(ops.paged_attention(q, k, v, *rest), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(32, 8, 128), (32, 4, 64), (8, 4, 256), (71, 1, 64), (32, 32, 80)]
)
def test_real_sizes(heads, kv_heads, size):
    ragged = [(37 * index % 1500, 1) for index in range(250)]
    short = ([(8990, 8)], [(5, 1), (3000, 2), *[(700, 6)] * 9], [(2000, 100)])
    for sequences in (*short, [(9000, 1)], [(200, 1)] * 300, ragged, [(3000, 1), (0, 700), (1000, 300)]):
        args = paged_case(sequences, torch.bfloat16, heads, kv_heads, size, page_size=16, padding=3)
        check(args, torch.bfloat16, **rotary_tables(9001, size, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [[(40, 1)], [(40, 30)], [(40, 130)]])
def test_pages_beyond_32_bit_offsets(sequences):
    args = paged_case(sequences, torch.float16, heads=16, kv_heads=16, size=128, page_size=16)
    expected, near = ops.paged_attention(*widened(args)), len(args[3])
    for index in (3, 4):
        far = args[index].new_empty((70_000 + near, *args[index].shape[1:]))
        far[70_000:], args[index] = args[index], far
    args[5].page_table.add_(70_000)
    assert args[3].stride(0) == 32_768
    assert_close(KERNELS[ops.paged_attention](Launcher(TARGETS[0], DEVICE), *args), expected, torch.float16)


def test_heads_too_large_for_the_gpu_are_refused_with_the_reason():
    huge = torch.empty(1, 1, 1, 4096, device="meta")
    assert "shared memory" in unsupported(ops.paged_attention, dict.fromkeys("qkv", huge), A10)


@pytest.mark.parametrize("step", ["split", "mixed", "short"])
@pytest.mark.parametrize(
    "size", [24, 32, *(pytest.param(size, marks=pytest.mark.gpu) for size in (16, 64, 96, 128, 256))]
)
def test_an_fp8_cache(step, size):
    q, k, v, *caches, step, group, scale, _ = paged_case(STEPS[step], DTYPES[-1], 2, 1, size, page_size=16, padding=1)
    v[0, 0, 0, 0] = 1000  # saturates
    wanted, live = [cache.to(FP8) for cache in caches], step.rows > 0
    expected = ops.paged_attention(*widened((q, k, v)), *wanted, step, group, scale)
    assert wanted[1].float().nan_to_num().max() == 448
    for target in TARGETS:
        own = [cache.to(FP8) for cache in caches]
        got = KERNELS[ops.paged_attention](Launcher(target, DEVICE), q, k, v, *own, step, group, scale)
        assert_close(got[0, live], expected[0, live], q.dtype)
        assert all(
            torch.equal(a[1:].view(torch.uint8), b[1:].view(torch.uint8)) for a, b in zip(own, wanted, strict=True)
        )
