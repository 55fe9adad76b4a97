"""Inputs for the ops, and the comparison of a kernel with its reference."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.step import TILE_TOKENS
from autodeploy.custom_ops.triton import KERNELS, Launcher, Target

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")  # the interpreter has no bfloat16
A10 = Target(86, 101376, 72)
TARGETS = [Target.of(DEVICE)] + [A10] * (DEVICE.type == "cuda")


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def assert_close(got, want, dtype):
    """Every element is within a few roundings of `dtype`, at the scale of the element or of its own vector."""
    rounding = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    assert got.shape == want.shape
    got, want = got.float(), want.float()
    excess = (got - want).abs() - rounding * (want.abs() + want.square().mean(-1, keepdim=True).sqrt())
    assert (excess <= 0).all(), f"off by {excess.max():.3g} more than is allowed"


def widened(values):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True), values
    )


def check_kernel(op, *args, **kwargs):
    """The kernel, on each target, against the reference in float32."""
    expected = tree_leaves(ops.REFERENCES[op](*widened(args), **widened(kwargs)))
    for target in TARGETS:
        launch = Launcher(target, DEVICE)
        own_args, own_kwargs = (
            (args, kwargs) if len(TARGETS) == 1 else tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        )
        for got, want in zip(tree_leaves(KERNELS[op](launch, *own_args, **own_kwargs)), expected, strict=True):
            assert_close(got, want, args[0].dtype)
        assert not launch.counters.any()


def paged_case(sequences, dtype, heads=4, kv_heads=2, size=16, value_size=None, page_size=4, padding=0, window=None):
    """Arguments of `paged_attention` for (cached, new) token counts, singles first. Dead slots hold NaN."""
    value_size, mixed = value_size or size, any(new > 1 for _, new in sequences)
    pages_each = [-(-(cached + new) // page_size) for cached, new in sequences]
    table = torch.zeros(1, len(sequences) + 1, max(pages_each), dtype=torch.int32)
    for row, pages in enumerate((torch.randperm(sum(pages_each)) + 1).split(pages_each), 1):
        table[0, row, : len(pages)] = pages
    caches = [
        torch.full((sum(pages_each) + 1, kv_heads, page_size, n), torch.nan, dtype=dtype, device=DEVICE)
        for n in (size, value_size)
    ]
    positions, rows, tiles = [], [], []
    for row, (cached, new) in enumerate(sequences, 1):
        live = torch.arange(max(0, cached - window + 1) if window else 0, cached)
        for cache in caches:
            cache[table[0, row, live // page_size].long(), :, live % page_size] = randn(
                len(live), kv_heads, cache.shape[3], dtype=dtype
            )
        tiles += [(len(rows) + first, min(TILE_TOKENS, new - first)) for first in range(0, new, TILE_TOKENS) if new > 1]
        positions += range(cached, cached + new)
        rows += [row] * new
    singles = sum(new == 1 for _, new in sequences) + padding * (not mixed)
    positions, rows = (torch.tensor(values + [0] * padding) for values in (positions, rows))
    room = torch.tensor(tiles + [(0, 0)] * mixed, dtype=torch.int64).reshape(-1, 2)
    step = (positions, rows, rows[: len(sequences) + padding], room, torch.tensor([singles, len(tiles)]), table)
    widths = [heads * size, kv_heads * size, kv_heads * value_size]
    q, k, v = randn(1, len(rows), sum(widths), dtype=dtype).split(widths, -1)
    operands = (q.unflatten(2, (heads, -1)), k.unflatten(2, (kv_heads, -1)), v.unflatten(2, (kv_heads, -1)))
    return [*operands, *caches, ops.Step(*(x.to(DEVICE) for x in step)), 0, size**-0.5, window]


def rotary_tables(length, width, dtype):
    angles = 3 * randn(length, width)
    return {"cos_table": angles.cos().to(dtype), "sin_table": angles.sin().to(dtype)}
