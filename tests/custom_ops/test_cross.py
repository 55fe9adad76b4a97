import itertools

import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import SPAN_TOKENS, running_count
from autodeploy.custom_ops.quantised import FP8
from autodeploy.custom_ops.triton import KERNELS, Launcher
from support.kernels import DEVICE, DTYPES, TARGETS, assert_close, check_kernel, paged_case, randn, widened

FORMS = {
    "plain": {"heads": 2, "kv_heads": 2},
    "odd_sizes": {"heads": 3, "kv_heads": 1, "size": 40, "value_size": 24, "page_size": 3},
}
SIZES = {
    f"size {size}": {"heads": 4, "kv_heads": 2, "size": size, "page_size": 16} for size in (16, 32, 64, 80, 128, 256)
}
INTERPRETED = {"plain": torch.float16, "odd_sizes": torch.float32, "fp8": torch.float16}


def cases(*forms):
    """Triton's interpreter is slow, so most need a GPU."""
    pairs = itertools.product((*forms, *SIZES), DTYPES)
    marked = [pytest.param(form, x, marks=[pytest.mark.gpu] * (INTERPRETED.get(form) != x)) for form, x in pairs]
    return pytest.mark.parametrize(("form", "dtype"), marked, ids=str)


@cases(*FORMS, "fp8")
def test_cross_attention_reads_what_was_stored_for_each_row(dtype, form):
    """Slots that nothing was stored in hold NaN."""
    counts, sizes = {"plain": (1, 1), "fp8": (1, 2)}.get(form, (1, 1, 3, 130)), (FORMS | SIZES).get(form, {})
    lengths, softcap = (150, 1, 33, 70)[: len(counts)], None if form == "plain" else 1.0
    q, *_, step, _, scale, _ = paged_case([(0, count) for count in counts], dtype, padding=1, **sizes)
    _, k, v, *caches, source, _, _, _ = paged_case([(0, length) for length in lengths], dtype, **sizes)
    if form == "fp8":
        k, v, caches = k.to(FP8).to(dtype), v.to(FP8).to(dtype), [cache.to(FP8) for cache in caches]
    page_size, table = caches[0].shape[2], source.page_table
    slots = table[:, source.rows, source.positions // page_size].long() * page_size + source.positions % page_size
    others = [cache.clone() for cache in caches]
    ops.store_keys(k, v, *caches, slots, 0)
    KERNELS[ops.store_keys](Launcher(TARGETS[0], DEVICE), k, v, *others, slots, 0)
    torch.testing.assert_close(widened(others), widened(caches), rtol=0, atol=0, equal_nan=True)
    step = step._replace(page_table=torch.cat((table.new_tensor((0, *lengths)).view(1, -1, 1), table), 2))

    own = zip(*widened((q[:, :-1].split(counts, 1), k.split(lengths, 1), v.split(lengths, 1))), strict=True)
    expected = torch.cat([ops.cross_attention(*operands, scale, softcap) for operands in own], 1)
    assert_close(ops.paged_cross_attention(q, *caches, step, 0, scale, softcap)[:, :-1], expected, dtype)
    for target in TARGETS:
        launch = Launcher(target, DEVICE)
        got = KERNELS[ops.paged_cross_attention](launch, q, *caches, step, 0, scale, softcap)
        assert_close(got[:, :-1], expected, dtype)
        assert not got[:, -1].any() and not launch.counters.any()


@cases(*FORMS)
def test_encoder_attention_keeps_within_each_input(dtype, form):
    lengths = (1, 70, 9)
    q, k, v, *_, scale, _ = paged_case([(0, length) for length in lengths], dtype, padding=2, **(FORMS | SIZES)[form])
    bounds = itertools.pairwise((0, *itertools.accumulate(lengths)))
    spans = [
        (x, min(x + SPAN_TOKENS, end), start, end) for start, end in bounds for x in range(start, end, SPAN_TOKENS)
    ]
    options = (20, 1.0, None) if form == "odd_sizes" else (None, None, randn(q.shape[2], 11))
    check_kernel(ops.encoder_attention, q, k, v, scale, *options, torch.tensor([*spans, (0,) * 4], device=DEVICE))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "learned"), [((40,), True), ((1280,), False), ((3, 40), True)])
def test_layer_norm(dtype, shape, learned):
    x = randn(2, 3, 2 * shape[-1], dtype=dtype)[..., : shape[-1]].add_(3)
    args = (x, shape, *(randn(*shape, dtype=dtype) if learned else None for _ in range(2)), 0.1, False)
    op = torch.ops.aten.layer_norm.default
    assert_close(KERNELS[op](Launcher(TARGETS[0], DEVICE), *args), op(*widened(args)), dtype)


def test_a_running_count_starts_again_with_each_input():
    flags, positions = torch.tensor([[1, 0, 1, 1, 0, 1, 1]]), torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
    assert running_count(flags, positions).tolist() == [[1, 1, 2, 1, 0, 1, 2]]


def test_the_reference_takes_a_long_input_in_parts(monkeypatch):
    operands = (*(randn(1, 50, 2, 8) for _ in range(3)), 0.3, 20, None, randn(2, 11))
    whole = ops.encoder_attention(*operands)
    monkeypatch.setattr("autodeploy.custom_ops.cross._MAX_SCORES", 700)
    torch.testing.assert_close(ops.encoder_attention(*operands), whole)
