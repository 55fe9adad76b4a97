"""Each product kernel on each form of `QuantisedMatrix`, against the same matrix in float32."""

import dataclasses

import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.quantised import FP8, to_fp8
from autodeploy.custom_ops.triton import KERNELS, Launcher, rowwise
from autodeploy.custom_ops.triton.packed import dequantise, multiplies_in_fp8
from support.kernels import DEVICE, DTYPES, TARGETS, assert_close, check_kernel, randn, widened
from support.matrices import FORMS, random_matrix

HALF = DTYPES[-1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantising_is_exact_but_for_one_rounding(form, dtype):
    weight = random_matrix(form, 20, 288, device=DEVICE)
    for target in TARGETS:
        assert torch.equal(dequantise(Launcher(target, DEVICE), weight, dtype), weight.values().to(dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (3, torch.float32), (70, HALF), (130, HALF)])
def test_fused_linear(form, tokens, dtype):
    inputs, outputs = (4128, 12) if tokens == 1 else (288, 80)
    x, weight = (
        randn(1, tokens, inputs, dtype=dtype),
        random_matrix(form, outputs, inputs, device=DEVICE, exact=dtype == HALF),
    )
    extras = (randn(outputs, dtype=dtype), "silu gated", randn(1, tokens, outputs // 2, dtype=dtype))
    check_kernel(ops.fused_linear, x, weight, *extras, 1 + randn(inputs, dtype=dtype, scale=0.1), 0.1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 9])
def test_moe(form, tokens):
    x, (chosen, shares) = randn(tokens, 160, dtype=HALF), ops.route(randn(tokens, 3), 2, True)
    up, down = (random_matrix(form, 3, *shape, device=DEVICE, exact=True) for shape in ((64, 160), (160, 32)))
    check_kernel(ops.moe, x, chosen.where(chosen != 1, -1), shares, up, down, "silu gated", randn(3, 64, dtype=HALF))


def test_tokens_round_as_torch_rounds_them():
    every = torch.arange(127, dtype=torch.uint8, device=DEVICE).view(FP8).float()
    between = [torch.lerp(every[:-1], every[1:], share) for share in (0.49, 0.5, 0.51)]
    x = torch.cat((every, *between)) * torch.tensor([[4.0], [-0.125], [0.0]], device=DEVICE)
    for target in TARGETS:
        codes, scales = rowwise.to_fp8(Launcher(target, DEVICE), x)
        assert torch.equal(codes.float(), to_fp8(x)[0].float())
        torch.testing.assert_close(scales, to_fp8(x)[1][:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 8, 24, 64, 200, 1000])
def test_real_sizes(form, tokens):
    x = randn(tokens, 4096, dtype=HALF)
    check_kernel(
        ops.fused_linear, x, random_matrix(form, 9232, 4096, device=DEVICE, exact=True), activation="silu gated"
    )
    check_kernel(ops.fused_linear, x, random_matrix(form, 2048, 4096, device=DEVICE), residual=x[:, :2048])


def exact_in_fp8(form, tokens, *shape):
    """Tokens and a weight of small whole numbers, each row scaled. FP8 tensor cores keep only 14 bits of a sum."""
    signs = torch.randint(-1, 2, (tokens, shape[-1]), device=DEVICE)
    weight = random_matrix(form, *shape, device=DEVICE)
    weight = dataclasses.replace(weight, codes=(32 * randn(*shape, scale=2).round()).to(FP8), rounds_inputs=True)
    return (signs * (0.5 + torch.rand(tokens, 1, device=DEVICE))).to(HALF), weight


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 24, 64, 100, 300, 1100, 2100])
@pytest.mark.parametrize(("outputs", "inputs"), [(9232, 4112), (4104, 8192)])
@pytest.mark.parametrize("form", ["fp8", "fp8_blocks"])
def test_products_in_fp8(form, tokens, outputs, inputs):
    x, weight = exact_in_fp8(form, tokens, outputs, inputs)
    if not multiplies_in_fp8(weight, TARGETS[0]):
        pytest.skip("this GPU has no FP8 products")
    bias, residual = randn(outputs, dtype=HALF), randn(tokens, outputs, dtype=HALF)
    before = residual.clone()
    for options in ({"activation": "silu gated"}, {"bias": bias, "activation": "gelu"}, {"residual": residual}):
        got = KERNELS[ops.fused_linear](Launcher(TARGETS[0], DEVICE), x, weight, **options)
        assert_close(got, ops.REFERENCES[ops.fused_linear](x.float(), weight, **widened(options)), HALF)
    assert torch.equal(residual, before)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 9, 100, 2000])
@pytest.mark.parametrize("form", ["fp8", "fp8_blocks"])
def test_experts_in_fp8(form, tokens):
    x, weight = exact_in_fp8(form, tokens, 16, 520, 1040)
    check_kernel(ops.expert_linear, x, ops.route(randn(tokens, 16), 4, True)[0], weight)
