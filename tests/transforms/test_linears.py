import pytest
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.transforms import (
    fuse_linear_activation,
    fuse_norm_linear,
    fuse_residual,
    fuse_residual_norm,
    fuse_sibling_linears,
)
from support.graphs import Function, apply, export, op_names, outcome, randn


def run(passes, function):
    x = randn(2, 3, 8)
    gm = export(Function(function, a=(8, 8), b=(16, 8), odd=(3, 8), vector=(8,)), x)
    report = apply(passes, gm, (x,))
    return outcome(report), op_names(gm)


def norm(m, x):
    return ops.rms_norm(x, m.vector, 1e-6)


def test_siblings_merge_with_or_without_a_bias_but_not_when_unaligned():
    def siblings(m, x):
        return F.linear(x, m.a, m.vector), F.linear(x, m.b), F.linear(x, m.odd)

    result, names = run(fuse_sibling_linears, siblings)
    assert (result, names.count("linear")) == ((1, []), 2)


def test_a_whole_layer_becomes_two_products():
    def layer(m, x):
        return x + F.linear(ops.activate(F.linear(norm(m, x), m.b), "silu gated"), m.a)

    passes = [fuse_linear_activation, fuse_residual, fuse_norm_linear]
    assert run(passes, layer) == ((1, []), ["fused_linear", "fused_linear"])


def test_a_sum_that_is_normalised_and_also_kept():
    result, names = run(fuse_residual_norm, lambda m, x: (norm(m, total := x + x.exp()), total))
    assert (result, names) == ((1, []), ["exp", "add_rms_norm", "getitem", "getitem"])


def test_a_product_that_is_needed_before_its_activation():
    result, _ = run(fuse_linear_activation, lambda m, x: (ops.activate(h := F.linear(x, m.a), "relu"), h))
    assert result == (0, ["its inner value `linear` is also used by `output`"])


@pytest.mark.parametrize(
    ("fuse", "function"),
    [
        (fuse_residual, lambda m, x: F.linear(x, m.a) + x[:, :1]),
        (fuse_residual, lambda m, x: (h := F.linear(x, m.a)) + h),
        (fuse_residual_norm, lambda m, x: norm(m, x + x[:, :1])),
        (fuse_norm_linear, lambda m, x: (F.linear(h := norm(m, x), m.a), h)),
        (fuse_sibling_linears, lambda m, x: (F.linear(x, m.a), F.linear(x.exp(), m.b))),
    ],
)
def test_broadcasts_and_shared_values_are_no_candidates(fuse, function):
    assert run(fuse, function)[0] == (0, [])
