import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.quantised import FP8
from autodeploy.custom_ops.triton import KERNELS, Launcher, unsupported
from support.kernels import A10, DEVICE, DTYPES, TARGETS, assert_close, paged_case, randn, widened


def latent_case(sequences, dtype, heads=3, size=24, extra_size=8, **options):
    q_extra, extra, latent, *rest = paged_case(sequences, dtype, heads, 1, extra_size, size, **options)[:7]
    q = randn(heads, q_extra.shape[1], size, dtype=dtype).transpose(0, 1)[None]
    return [q, q_extra, latent, extra, *rest, (size + extra_size) ** -0.5]


def check(args, dtype):
    live, expected = args[6].rows > 0, ops.latent_attention(*widened(args))
    for target in TARGETS:
        caches = [cache.clone() for cache in args[4:6]]
        got = KERNELS[ops.latent_attention](Launcher(target, DEVICE), *args[:4], *caches, *args[6:])
        assert_close(got[0, live], expected[0, live], dtype)
        assert got.isfinite().all()


@pytest.mark.parametrize(
    ("sequences", "padding", "dtype"),
    [
        ([(0, 1), (5, 1), (70, 1)], 2, torch.float32),
        ([(150, 1)], 0, DTYPES[-1]),
        ([(100, 1), (0, 1), (0, 7), (45, 131)], 1, torch.float32),
    ],
)
def test_the_kernels_equal_the_reference(sequences, padding, dtype):
    check(latent_case(sequences, dtype, padding=padding), dtype)


def check_sparse(sequences, dtype, count, heads=3, size=16, **sizes):
    """Small whole numbers make the scores exact, and many of them equal."""
    q, k, _, cache, _, step = paged_case(sequences, dtype, heads, 1, size, padding=2)[:6]
    args = [q.round(), k.round(), randn(1, q.shape[1], heads).round(), count, cache.round(), step, 0]
    expected = ops.paged_select_keys(*widened(args))
    got = KERNELS[ops.paged_select_keys](Launcher(TARGETS[0], DEVICE), *args)
    assert torch.equal(got.sort().values, expected.sort().values)
    check([*latent_case(sequences, dtype, heads, padding=2, **sizes), randn(heads, dtype=dtype), got], dtype)


@pytest.mark.parametrize("sequences", [[(90, 1)], [(3, 1), (40, 1), (18, 4)]])
def test_chosen_keys_and_sinks(sequences):
    check_sparse(sequences, DTYPES[-1], 20)


def test_the_reference_equals_attention_over_the_whole_sequence():
    q, q_extra, latent, extra, *_, scale = args = latent_case([(0, 150)], torch.float32)
    expected = ops.attention(torch.cat((q, q_extra), -1), torch.cat((latent, extra), -1), latent, scale)
    torch.testing.assert_close(ops.latent_attention(*args), expected)


def test_latents_too_large_for_the_gpu_are_refused():
    args = {"q": torch.empty(1, 1, 1, 4096), "q_extra": torch.empty(1, 1, 1, 64)}
    assert "shared memory" in unsupported(ops.latent_attention, args, A10)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size", "extra_size"), [(128, 512, 64), (20, 512, 64), (16, 256, 32)])
def test_real_sizes(heads, size, extra_size):
    ragged = [(37 * index % 900, 1) for index in range(40)]
    for sequences in ([(9000, 1)], [(50, 1)] * 600, ragged, [(3000, 1), (0, 300), (500, 200)]):
        check(latent_case(sequences, torch.bfloat16, heads, size, extra_size, page_size=16, padding=3), torch.bfloat16)


@pytest.mark.gpu
def test_chosen_keys_at_real_sizes():
    for sequences in ([(9000, 1)], [(5000, 1), (10, 1), (2000, 150)]):
        check_sparse(sequences, torch.bfloat16, 2048, 64, 128, extra_size=64)


@pytest.mark.parametrize("sizes", [(3, 24, 8), pytest.param((16, 512, 64), marks=pytest.mark.gpu)])
def test_an_fp8_cache(sizes):
    args = latent_case([(40, 1), (9, 7)], DTYPES[-1], *sizes)
    operands, caches, rest = args[:4], args[4:6], args[6:]
    expected = ops.latent_attention(*widened(operands), *(cache.to(FP8) for cache in caches), *rest)
    for target in TARGETS:
        got = KERNELS[ops.latent_attention](Launcher(target, DEVICE), *operands, *(x.to(FP8) for x in caches), *rest)
        assert_close(got, expected, DTYPES[-1])
