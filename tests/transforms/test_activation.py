import math

import pytest
import torch
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.transforms import match_activation
from support.graphs import Function, apply, export, only_call, op_names, outcome, randn

UNKNOWN = "it is none of silu, gelu, gelu_tanh, relu, relu2, plain or gated"


def run(activation):
    def forward(m, x):
        return F.linear(activation(F.linear(x, m.gate), F.linear(x, m.up)), m.down)

    gm = export(Function(forward, gate=(16, 8), up=(16, 8), down=(8, 16)), randn(2, 3, 8))
    return gm, apply(match_activation, gm, (randn(2, 3, 8),))


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda gate, up: up * F.silu(gate), "silu gated"),
        (lambda gate, up: F.gelu(up) * gate, "gelu gated"),
        (lambda gate, up: gelu_by_hand(gate), "gelu_tanh"),
        (lambda gate, up: gate * torch.sigmoid(1.702 * gate), "silu alpha=1.702"),
        (lambda gate, up: F.relu(gate) ** 2, "relu2"),
        (lambda gate, up: F.silu(gate.clamp(max=70)) * (up.clamp(-70, 70) + 1), "silu gated limit=70.0 shift=1.0"),
    ],
)
def test_known_activations_have_one_product_before_them(activation, expected):
    gm, report = run(activation)
    assert (outcome(report), only_call(gm, ops.activate)["activation"]) == ((1, []), expected)
    assert op_names(gm)[-3:] == ["linear", "activate", "linear"]
    assert op_names(gm).count("linear") == 2


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda gate, up: torch.sigmoid(gate) * up, UNKNOWN),
        (lambda gate, up: F.silu(gate) * up.clamp(max=500), UNKNOWN),
        (lambda gate, up: F.silu(gate.half()).float() * up, "it rounds to torch.float16 on the way"),
    ],
)
def test_near_misses(activation, reason):
    assert outcome(run(activation)[1]) == (0, [reason])
