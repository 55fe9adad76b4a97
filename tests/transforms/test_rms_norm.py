import pytest
import torch
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.transforms import match_rms_norm
from support.graphs import Function, apply, export, only_call, op_names, outcome, randn

WIDTH, EPS = 16, 1e-3


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def in_place(x, w):
    x = x.clone()
    x *= torch.rsqrt(mean_square(x) + EPS)
    return x.mul_(w)


SPELLINGS = {
    "rsqrt": (lambda x, w: w * (x * torch.rsqrt(mean_square(x) + EPS)), EPS),
    "divided": (lambda x, w: x / torch.sqrt(torch.mean(x * x, dim=2, keepdim=True) + EPS) * w, EPS),
    "power": (lambda x, w: x * (x.square().sum(-1, keepdim=True) / WIDTH + EPS) ** -0.5 * w, EPS),
    "one over": (lambda x, w: x * (1.0 / torch.sqrt(EPS + mean_square(x))) * w, EPS),
    "one plus weight": (lambda x, w: x * torch.rsqrt(mean_square(x) + EPS) * (1 + w), EPS),
    "weight first": (lambda x, w: w * x * torch.rsqrt(mean_square(x) + EPS), EPS),
    "weight first, divided": (lambda x, w: w * x / (mean_square(x) + EPS).sqrt(), EPS),
    "axis put back": (lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + EPS).unsqueeze(-1) * w, EPS),
    "eps as a tensor": (lambda x, w: x * torch.rsqrt(mean_square(x) + torch.tensor(EPS)) * w, EPS),
    "vector norm": (lambda x, w: x / (x.norm(2, dim=-1, keepdim=True) * WIDTH**-0.5) * w, 0),
    "squared norm": (lambda x, w: x * torch.rsqrt(x.norm(dim=-1, keepdim=True) ** 2 / WIDTH + EPS) * w, EPS),
    "normalize": (lambda x, w: F.normalize(x, dim=-1) * WIDTH**0.5 * w, 1e-24 / WIDTH),
    "in place": (in_place, EPS),
    "builtin": (lambda x, w: F.rms_norm(x, (WIDTH,), w, EPS), EPS),
    "builtin with its own eps": (lambda x, w: F.rms_norm(x, (WIDTH,)) * w, torch.finfo(torch.float32).eps),
    "no weight": (lambda x, w: x * torch.rsqrt(mean_square(x) + EPS), EPS),
}


def run(function, dtype=torch.float32, dynamic=None):
    x = randn(2, 5, WIDTH).to(dtype)
    gm = export(Function(lambda m, x: function(x, m.weight), weight=(WIDTH,)).to(dtype), x, dynamic=dynamic)
    return gm, apply(match_rms_norm, gm, (x,))


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_the_op_alone(name):
    function, eps = SPELLINGS[name]
    gm, report = run(function, dynamic=(1,))
    call = only_call(gm, ops.rms_norm)
    assert (outcome(report), call["x"].op, call["eps"]) == ((1, []), "placeholder", pytest.approx(eps))
    assert op_names(gm)[-1] == "rms_norm"


def wide(x):
    return x.float() * torch.rsqrt(mean_square(x.float()) + EPS)


@pytest.mark.parametrize(
    ("function", "round_first"),
    [(lambda x, w: w * wide(x).to(x.dtype), True), (lambda x, w: (wide(x) * w.float()).type_as(x), False)],
)
def test_half_precision_keeps_the_order_of_rounding(function, round_first):
    gm, report = run(function, torch.bfloat16)
    assert (outcome(report), only_call(gm, ops.rms_norm)["round_first"]) == ((1, []), round_first)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + EPS), "its mean is not over the last axis"),
        (lambda x, w: x * (x.pow(2).sum(-1, keepdim=True) / 15).rsqrt(), "it divides a sum of 16 squares by 15"),
        (lambda x, w: x / (mean_square(x).sqrt() + EPS), "its epsilon is outside the square root"),
        (lambda x, w: F.normalize(x, dim=-1) * w, "it scales 16 features to a length of 1"),
        (lambda x, w: F.normalize(x, dim=-1, eps=4.0) * 4, "it has a least length, and no epsilon"),
        (lambda x, w: F.rms_norm(x, (5, WIDTH)), "it normalises over several axes"),
        (lambda x, w: (x * mean_square(x).rsqrt(), mean_square(x)), "its inner value `mean` is also used by `output`"),
        (lambda x, w: x * mean_square(x).half().float().rsqrt(), "it rounds to torch.float16 on the way"),
    ],
)
def test_near_misses(function, reason):
    assert outcome(run(function)[1]) == (0, [reason])


def test_a_mean_that_broadcasts_along_the_wrong_axis_misses():
    x = randn(WIDTH, WIDTH)
    gm = export(lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + EPS), x)
    assert outcome(apply(match_rms_norm, gm, (x,))) == (0, ["it does not scale each row by its own mean"])
