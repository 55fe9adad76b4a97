import functools

import pytest
import torch
import transformers
from scipy.stats import chisquare

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.sampling import NOT_FINITE
from autodeploy.custom_ops.triton import KERNELS, Launcher
from support.kernels import DEVICE, TARGETS

SETTINGS = [(1.0, 0, 1.0, 0.0), (0.6, 0, 0.8, 0.0), (2.0, 7, 1.0, 0.0), (1.5, 40, 0.6, 0.0), (1.0, 0, 0.95, 0.1)]


@pytest.fixture(params=["reference", "kernel"])
def sample(request):
    kernel = functools.partial(KERNELS[ops.sample], Launcher(TARGETS[0], DEVICE))
    function = ops.sample if request.param == "reference" else kernel

    def run(logits, settings, seeds, positions=0):
        draws = torch.zeros(len(logits), 8, dtype=torch.float64)
        draws[:, :4], draws[:, 4], draws[:, 5] = torch.tensor(settings, dtype=torch.float64), seeds, positions
        draws[:, 6] = torch.arange(len(logits)).flip(0)
        last = torch.zeros(len(logits), dtype=torch.int64, device=DEVICE)
        tokens = function(logits.to(DEVICE), draws.to(DEVICE), last).cpu()
        assert torch.equal(last.cpu().flip(0)[tokens >= 0], tokens[tokens >= 0])
        assert ((last >= 0) & (last < logits.shape[1])).all()
        return tokens

    run.interpreted = request.param == "kernel" and DEVICE.type == "cpu"
    return run


def distribution(logits, temperature, top_k, top_p, min_p):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(-1)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("width", [100, pytest.param(50_257, marks=pytest.mark.gpu)])
def test_draws_follow_the_distribution_of_transformers(sample, settings, width):
    count = 100 if sample.interpreted else 40_000 if width == 100 else 4000
    logits = 3 * torch.randn(width, generator=torch.Generator().manual_seed(1))
    draw = torch.arange(count)
    tokens = sample(logits.to(DEVICE).expand(count, -1), settings, draw % 50, draw // 50)
    expected, seen = distribution(logits, *settings) * count, tokens.bincount(minlength=width).double()
    assert not seen[expected == 0].any()
    order = expected.argsort(descending=True)
    bins = (
        ((expected[order].cumsum(0) - expected[order]) / max(8, count / 200))
        .long()
        .clamp(max=count // max(8, count // 200) - 2)
    )
    expected, seen = (bins.bincount(x[order]) for x in (expected, seen))
    assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_greedy_takes_the_first_of_equal_logits(sample):
    logits = torch.randn(5, 1000).clamp(max=2.0)
    assert sample(logits, (0, 0, 1, 0), 0).tolist() == [row.tolist().index(2.0) for row in logits]


def test_a_draw_does_not_depend_on_its_neighbours(sample):
    logits, seeds = torch.randn(6, 300), torch.arange(6) + 2**51
    together = sample(logits, SETTINGS[1], seeds, 9)
    assert together.tolist() == [int(sample(logits[i : i + 1], SETTINGS[1], seeds[i], 9)) for i in range(6)]


@pytest.mark.parametrize("settings", [(0, 0, 1, 0), (1, 5, 0.5, 0.1)])
def test_logits_that_are_not_finite_are_reported(sample, settings):
    logits = torch.full((4, 200), -torch.inf)
    logits[:3, 150] = 0
    logits[1, 77], logits[2, 3] = torch.nan, torch.inf
    assert sample(logits, settings, 0).tolist() == [150, NOT_FINITE, NOT_FINITE, NOT_FINITE]
