import pytest
import torch

from autodeploy.transforms import normalise
from autodeploy.transforms.graph import writes
from support.graphs import Function, apply, export, randn


def chained(x):
    return x.exp().mul_(2).add_(x)


def read_before_and_after(x):
    y = x.exp()
    before, row = y.sum(), y[0]
    y.div_(3)
    return before, row


def through_views(x):
    y = x.exp()
    y.T[1:3].zero_()
    y.view(-1)[::5] += 1
    return y


def through_a_copy(x):
    y = x.exp()
    y.T.reshape(-1).zero_()
    return y


def with_a_wider_operand(x):
    return x.half().add_(x)


@pytest.mark.parametrize(
    "function", [chained, read_before_and_after, through_views, through_a_copy, with_a_wider_operand]
)
def test_writes_to_intermediates_go(function):
    gm = export(function, randn(4, 6))
    apply(normalise, gm, (randn(4, 6),))
    assert not any(map(writes, gm.graph.nodes))


def test_writes_to_inputs_and_buffers_stay():
    gm = export(Function(lambda m, x: x.add_(m.total.add_(1)) * 2, total=torch.zeros(3)), torch.zeros(3))
    normalise(gm)
    x = torch.zeros(3)
    gm(x)
    assert (gm(x).tolist(), x.tolist()) == ([6, 6, 6], [3, 3, 3])
