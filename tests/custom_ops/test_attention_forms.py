"""Chunks and position biases."""

import pytest
import torch

from autodeploy import custom_ops as ops
from support.kernels import DEVICE, DTYPES, check_kernel, paged_case, randn

SLOPES = torch.tensor([0.5, 0.1, 0.01, 0.001], device=DEVICE)
FORMS = {"chunks": (48, {"chunk": 48}), "slopes": (None, {"slopes": SLOPES})}
PADDINGS = pytest.mark.parametrize(
    "padding", [pytest.param(0, id="short_runs"), pytest.param(110, id="prefill", marks=pytest.mark.slow)]
)


@PADDINGS
@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_equal_the_reference(form, padding):
    (window, options), sequences = FORMS[form], [(96, 1), (140, 1), (70, 40)]
    check_kernel(ops.paged_attention, *paged_case(sequences, DTYPES[-1], window=window, padding=padding), **options)


@PADDINGS
def test_a_bias_by_distance(padding):
    args = paged_case([(0, 1), (140, 1), (70, 20)], DTYPES[-1], padding=padding)
    check_kernel(ops.paged_attention, *args, distance_bias=randn(1, 22 + padding, 4, 50, dtype=DTYPES[-1]))


@pytest.mark.parametrize("form", FORMS)
def test_the_reference_equals_attention_with_that_mask(form):
    (window, options), at = FORMS[form], torch.arange(150, device=DEVICE)
    q, k, v, *rest = paged_case([(0, 150)], torch.float32, window=window)
    mask = at // 48 == at[:, None] // 48 if form == "chunks" else SLOPES[:, None, None] * at
    expected = ops.attention(q, k, v, 0.25, mask=mask)
    torch.testing.assert_close(ops.attention(q, k, v, 0.25, True, window, **options), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ops.paged_attention(q, k, v, *rest, **options), expected, atol=1e-4, rtol=0)
