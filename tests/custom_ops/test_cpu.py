import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cpu import pack

WEIGHTS = {
    "float32": lambda x: x,
    "from bfloat16": lambda x: x.bfloat16().float(),
    "beyond float16": lambda x: (x * 1e7).bfloat16().float(),
    "below float16": lambda x: (x * 1e-9).bfloat16().float(),
    "rows of unlike sizes": lambda x: (x * torch.logspace(-4, 2, x.shape[-2])[:, None]).bfloat16().float(),
    "zero": torch.zeros_like,
}


def assert_as_exact_as_float32(got, want):
    assert got.dtype == torch.float32 and got.shape == want.shape
    assert ((got - want).abs() <= 1e-5 * want.flatten(0, -2).abs().amax(0)).all()


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_packed_matrix_gives_the_same_product(kind):
    weight, x = WEIGHTS[kind](torch.randn(37, 50)), torch.randn(1, 100, 19).mT[..., ::2]
    for bias in (None, weight[:, 0]):
        want = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
        assert_as_exact_as_float32(ops.REFERENCES[ops.fused_linear](x, pack(weight), bias), want)


def test_packed_experts_give_the_same_products():
    weights, x, experts = torch.randn(4, 9, 16).bfloat16().float(), torch.randn(30, 16), torch.randint(4, (30, 2))
    want = ops.expert_linear(x.double(), experts, weights.double())
    assert_as_exact_as_float32(ops.REFERENCES[ops.expert_linear](x, experts, pack(weights)), want)
