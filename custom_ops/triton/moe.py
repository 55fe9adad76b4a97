"""Mixtures of experts, with no wait for the host. Few tokens read only their own experts; many are grouped first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.activation import Activation
from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.gemv import gemv, mix_gemv
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, cdiv, power_of_2
from autodeploy.custom_ops.triton.matmul import Groups, matmul
from autodeploy.custom_ops.triton.packed import Matrix, multiplies_in_fp8
from autodeploy.custom_ops.triton.rowwise import to_fp8
from autodeploy.custom_ops.triton.tiling import grouped_tiling


@triton.jit
def _route(
    logits: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    stride: int,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    CHOICES: tl.constexpr,
    BC: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, e, choice = tl.program_id(0).to(tl.int64), tl.arange(0, BE), tl.arange(0, BC)
    wait_for_inputs(PDL)
    scores = tl.load(logits + token * stride + e, e < EXPERTS, -float("inf")).to(tl.float32)
    mass = tl.exp(scores - tl.max(scores))
    total = tl.sum(mass)
    # The bits of a float that is not negative sort as it does, and put NaN first: the result is then NaN, not a fault.
    keys = tl.where(e < EXPERTS, mass.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, best_keys = tl.zeros((BC,), tl.int32), tl.zeros((BC,), tl.int32)
    for rank in tl.static_range(CHOICES):
        best = tl.max(keys)
        expert = tl.min(tl.where(keys == best, e, BE))
        chosen, best_keys = tl.where(choice == rank, expert, chosen), tl.where(choice == rank, best, best_keys)
        keys = tl.where(e == expert, -1, keys)
    kept = best_keys.to(tl.float32, bitcast=True)
    tl.store(experts + token * CHOICES + choice, chosen, choice < CHOICES)
    tl.store(shares + token * CHOICES + choice, kept / (tl.sum(kept) if RENORMALISE else total), choice < CHOICES)


def route(launch: Launcher, logits: Tensor, k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    experts, shares = (logits.new_empty((*logits.shape[:-1], k), dtype=kind) for kind in (torch.int64, torch.float32))
    logits, count = as_rows(logits), logits.shape[-1]
    sizes = {"EXPERTS": count, "BE": power_of_2(count), "CHOICES": k, "BC": power_of_2(k), "num_warps": 1}
    launch(_route, (len(logits),), logits, experts, shares, logits.stride(0), RENORMALISE=renormalise, **sizes)
    return experts, shares


@triton.jit(do_not_specialize=["num_pairs"])
def _group(
    experts: tl.tensor, pairs: tl.tensor, counts: tl.tensor, num_pairs: int, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    expert, count = tl.program_id(0).to(tl.int64), 0
    wait_for_inputs(PDL)
    for start in range(0, num_pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, pair < num_pairs, -1) == expert).to(tl.int32)
        tl.store(pairs + expert * num_pairs + count + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


def _grouped(launch: Launcher, experts: Tensor, count: int) -> Groups | None:
    """None while so few tokens share an expert that reading it once for each is faster."""
    pairs = experts.numel()
    if len(experts) == 1 or (len(experts) == 2 and pairs * 4 <= count):
        return None
    groups = Groups(*(experts.new_empty(shape, dtype=torch.int32) for shape in ((count, pairs), (count,))))
    block, warps = (512, 4) if pairs <= 1024 else (4096, 16)
    launch(_group, (count,), experts, *groups, pairs, BLOCK=block, num_warps=warps)
    return groups


def _product(
    launch: Launcher,
    x: Tensor,
    experts: Tensor,
    groups: Groups | None,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
) -> Tensor:
    """A line for each (token, choice) pair."""
    count, outputs, _ = weight.shape
    out = x.new_empty((experts.numel(), Activation.parse(activation).width(outputs) if activation else outputs))
    x = x.reshape(-1, x.shape[-1])
    if isinstance(weight, Tensor) or weight.order is None:
        x = x.contiguous()
    else:  # each expert has an order of its own, so each pair gets a line
        order = weight.order.expand(count, -1)[experts.flatten().clamp(0, count - 1)]
        x = x.gather(1, order.view(len(x), -1)).view(order.shape)
    if groups is None:
        gemv(launch, out, x, weight, bias, activation, experts=experts)
    else:
        x, x_scales = to_fp8(launch, x) if multiplies_in_fp8(weight, launch.target) else (x, None)
        tiling = grouped_tiling(len(out), count)
        if x_scales is not None:
            tiling = tiling._replace(depth=2 * tiling.depth, swap=tiling.tokens < 64)
        elif not isinstance(weight, Tensor):
            tiling = tiling._replace(rows=min(tiling.rows, 128))
        tiling = tiling.within(launch.target, x.element_size())
        matmul(launch, tiling, out, x, weight, bias, activation, groups=groups, x_scales=x_scales)
    return out


def expert_linear(launch: Launcher, x: Tensor, experts: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    experts = experts.long().contiguous()
    out = _product(launch, x, experts, _grouped(launch, experts, len(weight)), weight, bias, None)
    return out.view(*experts.shape, -1)


@triton.jit
def _mix(
    results: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    width: int,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        live = (n < width) & (tl.load(experts + pair) >= 0)
        total += tl.load(results + pair * width + n, live, 0.0).to(tl.float32) * tl.load(shares + pair).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * width + n, n < width, 0.0).to(tl.float32)
    tl.store(out + token * width + n, total, n < width)


def moe(
    launch: Launcher,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    up: Matrix,
    down: Matrix,
    activation: str,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    experts, shares, out = experts.long().contiguous(), weights.contiguous(), x.new_empty(x.shape)
    residual = None if residual is None else residual.contiguous()
    groups = _grouped(launch, experts, len(up))
    hidden = _product(launch, x, experts, groups, up, up_bias, activation)
    if groups is None and isinstance(down, Tensor):
        mix_gemv(launch, out, hidden, down, down_bias, residual, experts, shares)
    else:
        results, (tokens, width) = _product(launch, hidden, experts, groups, down, down_bias, None), x.shape
        launch(
            _mix,
            (tokens, cdiv(width, 1024)),
            results,
            experts,
            shares,
            residual,
            out,
            width,
            CHOICES=experts.shape[1],
            BLOCK=1024,
        )
    return out
