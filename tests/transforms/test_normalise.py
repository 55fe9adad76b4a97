import pytest
import torch
import torch.nn.functional as F

from autodeploy.transforms import normalise
from support.graphs import Function, apply, export, op_names, randn


def filled_in_two_parts(m, x):
    out = x.new_empty(*x.shape[:2], 12)
    out[..., :8].copy_(x)
    out[..., 8:] = x[:, :1, :4]
    return out


def overlapping_writes(m, x):
    out = x.clone()
    out[..., :5] = x[..., 3:]
    out[..., 4:] = x[..., :4]
    return out


def without_gradients(m, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x.exp()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: x.unsqueeze(1).flatten(0, 1).unflatten(2, (2, 4)).exp(), ["reshape", "exp"]),
        (lambda m, x: x.transpose(0, 1).contiguous().permute(1, 0, 2).exp(), ["exp"]),
        (lambda m, x: F.dropout(x.float().detach(), training=False).exp(), ["exp"]),
        (lambda m, x: torch.multiply(*x.chunk(2, -1)), ["slice", "slice", "mul"]),
        (lambda m, x: x.exp() + x.exp(), ["exp", "add"]),
        (lambda m, x: x @ m.weight.T, ["linear"]),
        (lambda m, x: torch.baddbmm(x.sum(), x, x.mT), ["sum", "permute", "bmm", "add"]),
        (lambda m, x: (x.transpose(0, 1) * 2).transpose(0, 1), ["mul"]),
        (filled_in_two_parts, ["slice", "slice", "expand", "cat"]),
        (without_gradients, ["exp"]),
    ],
)
def test_one_spelling(function, expected):
    gm = export(Function(function, weight=(4, 8)), randn(2, 3, 8), dynamic=(0, 1))
    apply(normalise, gm, (randn(4, 5, 8),))
    assert op_names(gm) == expected


def test_overlapping_writes_keep_their_order():
    gm = export(Function(overlapping_writes), randn(2, 3, 8))
    apply(normalise, gm, (randn(2, 3, 8),))
    assert op_names(gm).count("slice_scatter") == 2


def test_random_ops_and_constants_of_different_types_are_not_merged():
    gm = export(lambda x: (torch.rand_like(x) - torch.rand_like(x), x.long() + 1, x.long() + 1.0), randn(3))
    normalise(gm)
    assert (op_names(gm).count("rand_like"), op_names(gm).count("add")) == (2, 2)


def test_equal_nodes_merge_beside_a_write_but_not_across_it():
    def function(x, state):
        before = state.exp() + state.exp()
        state.add_(x)
        return before + state.exp()

    gm = export(function, randn(3), randn(3))
    apply(normalise, gm, (randn(3, seed=1), randn(3)))
    assert op_names(gm) == ["exp", "add", "add_", "exp", "add"]


def test_a_check_of_a_value_stays():
    def checked(x):
        torch._check(x.long().sum().item() > 0)
        return x + 1

    gm = export(checked, torch.ones(3))
    normalise(gm)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        gm(-torch.ones(3))
