import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.triton import KERNELS, Launcher
from autodeploy.custom_ops.triton.matmul import matmul
from autodeploy.custom_ops.triton.tiling import Tiling
from support.kernels import DEVICE, DTYPES, TARGETS, assert_close, check_kernel, randn, widened

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)
CLAMPED = "silu gated alpha=1.702 limit=1.5 shift=1.0"


@pytest.mark.parametrize("shape", [(1, 1, 64), (1, 37, 3, 24), (5, 3000)])
def test_norms(dtype, shape):
    x = randn(*shape[:-1], shape[-1] + 8, dtype=dtype)[..., 8:]
    weight = randn(shape[-1], dtype=dtype)
    check_kernel(ops.rms_norm, x, None, 1e-2)
    check_kernel(ops.rms_norm, x, weight, 1e-5, True)
    check_kernel(ops.add_rms_norm, x, randn(*shape, dtype=dtype), weight.float(), 1e-5)


@pytest.mark.parametrize("activation", ["silu gated", "gelu", "gelu_tanh gated", "relu", "relu2", CLAMPED])
def test_activations(dtype, activation):
    check_kernel(ops.activate, randn(3, 2200, dtype=dtype, scale=3), activation)


@pytest.mark.parametrize("tokens", [1, 3, 40, 300])
@pytest.mark.parametrize("form", ["plain", "norm_gated", "bias_gelu", "residual", "everything"])
def test_fused_linear(dtype, tokens, form):
    inputs, outputs = (1100, 22) if tokens == 1 else (168, 150)
    x, weight = randn(1, tokens, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias, norm = randn(outputs, dtype=dtype), {"norm_weight": randn(inputs, dtype=dtype), "norm_eps": 0.1}
    options = {
        "plain": {},
        "norm_gated": {"activation": "silu gated", **norm},
        "bias_gelu": {"bias": bias, "activation": "gelu"},
        "residual": {"residual": randn(1, tokens, outputs, dtype=dtype), "residual_is_dead": True},
        "everything": {
            "bias": bias,
            "activation": CLAMPED,
            "residual": randn(1, tokens, outputs // 2, dtype=dtype),
            **norm,
        },
    }
    if "norm_eps" in options[form]:
        options[form]["norm_weight"] = 1 + 0.1 * norm["norm_weight"]
    check_kernel(ops.fused_linear, x, weight, **options[form])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 16, 24, 64, 100, 200, 1000])
@pytest.mark.parametrize(("outputs", "inputs"), [(16400, 2056), (2048, 8192), (1024, 3072)])
def test_real_sizes(dtype, tokens, outputs, inputs):
    x, weight = randn(tokens, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    check_kernel(
        ops.fused_linear,
        x,
        weight,
        **{"activation": "silu gated"} if outputs > inputs else {"residual": x[:, :outputs]},
    )


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu2", "gelu gated", CLAMPED])
def test_many_tokens_with_a_bias(dtype, activation):
    x, weight = randn(1500, 1288, dtype=dtype), randn(5136, 1288, dtype=dtype, scale=0.04)
    check_kernel(ops.fused_linear, x, weight, randn(5136, dtype=dtype), activation)


def test_a_live_residual_is_not_overwritten(dtype):
    residual = randn(300, 32, dtype=dtype)
    before = residual.clone()
    KERNELS[ops.fused_linear](Launcher(TARGETS[0], DEVICE), residual * 2, randn(32, 32, dtype=dtype), residual=residual)
    assert torch.equal(residual, before)


@pytest.mark.parametrize("swap", [False, True])
def test_programs_that_share_a_tile_add_up(dtype, swap):
    args = (
        randn(20, 200, dtype=dtype),
        randn(100, 200, dtype=dtype, scale=0.07),
        randn(100, dtype=dtype),
        "silu gated",
    )
    launch, out = Launcher(TARGETS[0], DEVICE), randn(20, 50, dtype=dtype)
    matmul(launch, Tiling(16, 32, 32, 4, 2, splits=4, prefetch=2, swap=swap), out, *args)
    assert_close(out, ops.fused_linear(*widened(args)), dtype)
    assert not launch.counters.any()


@pytest.mark.parametrize(("tokens", "experts", "k"), [(1, 6, 3), (2, 16, 2), (9, 6, 3), (200, 3, 2)])
@pytest.mark.parametrize("activation", ["silu gated", "relu2", CLAMPED])
def test_moe(dtype, tokens, experts, k, activation):
    hidden, inner, biased = 40, 24, activation == CLAMPED
    rows = inner * (1 + ("gated" in activation))
    x, (chosen, shares) = randn(tokens, hidden, dtype=dtype), ops.route(randn(tokens, experts), k, True)
    up, down = (
        randn(experts, rows, hidden, dtype=dtype, scale=0.15),
        randn(experts, hidden, inner, dtype=dtype, scale=0.2),
    )
    extras = [randn(*shape, dtype=dtype) for shape in ((experts, rows), (experts, hidden), x.shape) if biased]
    check_kernel(ops.moe, x, chosen, shares, up, down, activation, *extras)
    check_kernel(ops.expert_linear, x, chosen, up, *extras[:1])
    if biased:  # half of the experts are another rank's
        check_kernel(ops.moe, x, chosen.where(chosen % 2 == 0, -1), shares, up, down, activation, *extras)


@pytest.mark.parametrize("renormalise", [False, True])
def test_route(dtype, renormalise):
    logits = torch.stack([torch.randperm(60) for _ in range(7)]).to(DEVICE, dtype) / 8
    check_kernel(ops.route, logits, 6, renormalise)


def test_route_keeps_experts_in_range_when_logits_are_nan(dtype):
    experts, shares = KERNELS[ops.route](Launcher(TARGETS[0], DEVICE), randn(2, 6, dtype=dtype) * torch.nan, 3, True)
    assert ((experts >= 0) & (experts < 6)).all()
    assert shares.isnan().all()
