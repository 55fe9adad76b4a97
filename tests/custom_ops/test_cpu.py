import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import cpu
from autodeploy.custom_ops.cpu import pack
from autodeploy.custom_ops.quantised import FP8, QuantisedMatrix
from autodeploy.custom_ops.step import CacheLayout, LayerCache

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


@pytest.mark.parametrize("group", [16, 48, 80])
@pytest.mark.parametrize("kind", ["fp8", "int4", "mxfp4"])
def test_a_quantised_matrix_gives_the_same_product_in_tiles(kind, group, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE_VALUES", 1000)
    codes, groups = (
        torch.randint(256, (3, 37, 80 if kind == "fp8" else 40), dtype=torch.uint8),
        (3, 37, -(-80 // group)),
    )
    codes = codes.masked_fill(codes & 127 == 127, 1).view(FP8) if kind == "fp8" else codes  # no NaN
    scales = torch.randint(120, 130, groups, dtype=torch.uint8) if kind == "mxfp4" else torch.rand(groups).half()
    zeros = torch.randint(16, groups, dtype=torch.uint8) if (kind, group) == ("int4", 48) else None
    stack = QuantisedMatrix(kind, codes, scales, group, zeros, torch.randperm(80), rounds_inputs=group == 80)
    x, bias = torch.randn(1, 19, 80), torch.randn(37)
    want = torch.nn.functional.linear(x, stack[1], bias)
    assert_as_exact_as_float32(torch.nn.functional.linear(x, pack(stack)[1], bias), want)


@pytest.mark.parametrize("length", [1, 3, 130])
@pytest.mark.parametrize("broken", range(3))
def test_attention_hides_no_nan(length, broken):
    operands = [torch.randn(1, length, heads, 8) for heads in (4, 2, 2)]
    operands[broken][0, :, 0, 0] = torch.nan
    step, cache = CacheLayout((LayerCache(2, 8, 8, None),), torch.float32).for_one_sequence(length, torch.device("cpu"))
    got, want = ops.paged_attention(*operands, *cache, step, 0, 0.3), ops.attention(*operands, 0.3)
    assert want.isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True)
