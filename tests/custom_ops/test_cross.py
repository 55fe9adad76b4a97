import itertools

import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import SPAN_TOKENS, running_count, store_keys
from autodeploy.custom_ops.triton import KERNELS, Launcher
from support.kernels import DEVICE, DTYPES, TARGETS, assert_close, check_kernel, paged_case, randn, widened

FORMS = {
    "plain": {"heads": 2, "kv_heads": 2},
    "odd_sizes": {"heads": 3, "kv_heads": 1, "size": 40, "value_size": 24, "page_size": 3},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("form", "counts"), [("plain", (1, 1)), ("odd_sizes", (1, 1, 3, 130))])
def test_cross_attention_reads_what_was_stored_for_each_row(dtype, form, counts):
    """Slots that nothing was stored in hold NaN."""
    lengths, softcap = (150, 1, 33, 70)[: len(counts)], None if form == "plain" else 1.0
    q, *_, step, _, scale, _ = paged_case([(0, count) for count in counts], dtype, padding=1, **FORMS[form])
    _, k, v, *caches, source, _, _, _ = paged_case([(0, length) for length in lengths], dtype, **FORMS[form])
    page_size, table = caches[0].shape[2], source.page_table
    slots = table[:, source.rows, source.positions // page_size].long() * page_size + source.positions % page_size
    store_keys(k, v, *caches, slots, 0)
    step = step._replace(page_table=torch.cat((table.new_tensor((0, *lengths)).view(1, -1, 1), table), 2))

    own = zip(*widened((q[:, :-1].split(counts, 1), k.split(lengths, 1), v.split(lengths, 1))), strict=True)
    expected = torch.cat([ops.cross_attention(*operands, scale, softcap) for operands in own], 1)
    assert_close(ops.paged_cross_attention(q, *caches, step, 0, scale, softcap)[:, :-1], expected, dtype)
    for target in TARGETS:
        launch = Launcher(target, DEVICE)
        got = KERNELS[ops.paged_cross_attention](launch, q, *caches, step, 0, scale, softcap)
        assert_close(got[:, :-1], expected, dtype)
        assert not got[:, -1].any() and not launch.counters.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_encoder_attention_keeps_within_each_input(dtype, form):
    lengths = (1, 70, 9)
    q, k, v, *_, scale, _ = paged_case([(0, length) for length in lengths], dtype, padding=2, **FORMS[form])
    bounds = itertools.pairwise((0, *itertools.accumulate(lengths)))
    spans = [
        (x, min(x + SPAN_TOKENS, end), start, end) for start, end in bounds for x in range(start, end, SPAN_TOKENS)
    ]
    options = (None, None, randn(2, 11)) if form == "plain" else (20, 1.0, None)
    check_kernel(ops.encoder_attention, q, k, v, scale, *options, torch.tensor([*spans, (0,) * 4], device=DEVICE))


def test_a_running_count_starts_again_with_each_input():
    flags, positions = torch.tensor([[1, 0, 1, 1, 0, 1, 1]]), torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
    assert running_count(flags, positions).tolist() == [[1, 1, 2, 1, 0, 1, 2]]
