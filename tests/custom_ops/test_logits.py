import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.sampling import Draw
from autodeploy.custom_ops.triton import KERNELS, Launcher
from support.kernels import DEVICE, DTYPES, TARGETS, randn

LARGE = pytest.param(151_936, marks=pytest.mark.gpu)


def both(op, *args):
    return KERNELS[op](Launcher(TARGETS[0], DEVICE), *args), op(*args)


def draws_with(column, values):
    draws = torch.zeros(len(values), len(Draw), dtype=torch.float64, device=DEVICE)
    draws[:, column] = torch.tensor(values)
    return draws


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [2100, LARGE])
def test_adjusting(width, dtype):
    logits, draws = randn(4, width + 3, dtype=dtype, scale=4)[:, :width], draws_with(Draw.ROW, [2, 0, 3, 1])
    draws[:, Draw.POSITION] = 5
    marks = torch.randint(7, (4, width), dtype=torch.int16, device=DEVICE)
    factors = torch.tensor([[1, 0, 0, 0], [1.3, 0.5, -0.25, 150], [0.7, 0, 0, 2], [1, -1, 2, 0]], device=DEVICE)
    tokens, ends = (torch.randint(end, (4, 200), device=DEVICE) for end in (width, 12))
    edits = torch.stack((tokens, randn(4, 200), ends), 1)
    edits[2, :, :2] = torch.tensor([[width - 1, width - 1], [3, -torch.inf], [torch.inf, 6]])
    got, want = both(ops.adjust_logits, logits, draws, marks, factors, edits)
    torch.testing.assert_close(got, want)
    assert got[0, -1] == -torch.inf and torch.equal(got[1], logits[1].float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("width", "top"), [(20, 20), (1000, 0), (1000, 8), pytest.param(151_936, 128, marks=LARGE.marks)]
)
def test_scoring(width, top, dtype):
    logits = (randn(4, width + 3, scale=12).round() / 4).to(dtype)[:, :width]  # with many ties
    logits[1, 3:] = -torch.inf
    logits[2, ::256] += 30  # one lane holds all the likeliest
    draws, tokens = draws_with(Draw.TARGET, [-1, 2, -1, width]), torch.tensor([7, 0, width - 1, 0], device=DEVICE)
    got, want = both(ops.score_logits, logits, draws, tokens, top)
    torch.testing.assert_close(got[:, :2], want[:, :2])
    torch.testing.assert_close(got[:, 2 + top :], want[:, 2 + top :])
    assert torch.equal(got[:, 2 : 2 + top].long(), logits.sort(descending=True, stable=True).indices[:, :top])
