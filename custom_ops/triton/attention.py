"""Launches paged attention. The grids depend on padded sizes alone; the kernels read the real ones on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.paged import PlannedStep
from autodeploy.custom_ops.step import TILE_TOKENS, Step
from autodeploy.custom_ops.triton.decode import decode
from autodeploy.custom_ops.triton.flash import Layout
from autodeploy.custom_ops.triton.fp8 import for_kernel
from autodeploy.custom_ops.triton.launcher import NUM_COUNTERS, Launcher, Target, as_rows, cdiv, power_of_2
from autodeploy.custom_ops.triton.pieces import MAX_CUT_SEQUENCES, Cut, cut_contexts
from autodeploy.custom_ops.triton.prefill import append, prefill
from autodeploy.custom_ops.triton.short_runs import MAX_TOKENS, short_runs

SPARE_TILES = 16  # programs beyond those for full tiles; any further tiles take another turn
_SHORT_PIECES = {"MAX_PIECES": 16, "LEAST_KEYS": 128}
_SHORT_PROGRAMS = 2  # for each multiprocessor


class Delegate(NamedTuple):
    """Another library's attention, for a step's longer runs."""

    attend: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    """`(queries, k_cache, v_cache, out)`, once the cache holds the new tokens."""
    takes_singles: bool


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def within(
        self, target: Target, key_block: int, value_block: int, itemsize: int, least_queries: int
    ) -> "Blocks | None":
        """Shrunk until it fits in shared memory."""
        blocks = self._replace(queries=max(self.queries, least_queries))
        while True:
            queries, keys, warps, stages = blocks
            buffers = stages if target.capability >= 90 and queries >= 64 else max(stages - 1, 1)
            staged = (buffers * keys * (key_block + value_block) + queries * (key_block + keys)) * itemsize
            if max(staged, queries * value_block * 4) <= target.shared_memory - 6144:
                return blocks
            if keys > 32 or (keys > 16 and queries <= max(least_queries, 32)):
                blocks = blocks._replace(keys=keys // 2)
            elif queries > least_queries:
                blocks = blocks._replace(queries=queries // 2, warps=min(warps, 4))
            elif stages > 1:
                blocks = blocks._replace(stages=stages - 1)
            else:
                return None


def _block(size: int) -> int:
    return max(power_of_2(size), 16)


def decode_blocks(layout: Layout, itemsize: int, target: Target, fp8: bool = False) -> Blocks | None:
    """A program of one warp needs no barriers, so it has only as many as its sums need for registers."""
    warps = min(max(1, _block(layout.group) * layout.value_block * itemsize // 4096), 8)
    wanted = Blocks(16, 32, warps, 5 if fp8 and layout.value_block <= 128 and itemsize == 2 else 3)
    return wanted.within(target, layout.key_block, layout.value_block, itemsize, _block(layout.group))


def prefill_blocks(layout: Layout, itemsize: int, target: Target) -> Blocks | None:
    wanted = Blocks(64, 64, 4, 2) if layout.value_block <= 128 else Blocks(64, 32, 8, 2)
    if target.capability == 90:  # looking up a page takes stages of its own, so five hold three blocks of keys
        wanted = {128: Blocks(64, 64, 4, 5), 256: Blocks(128, 64, 8, 2)}.get(layout.key_block, wanted)
    if itemsize == 4 or layout.value_block < 64:  # Triton 3.6 miscompiles some narrow chains of Hopper's wide products
        wanted = Blocks(32, 32, 4, 2)
    return wanted.within(target, layout.key_block, layout.value_block, itemsize, 16)


def short_blocks(layout: Layout, itemsize: int, target: Target) -> Blocks | None:
    wanted = Blocks(16, 32, 4, 2) if itemsize == 4 or layout.value_block > 128 else Blocks(32, 64, 4, 3)
    return wanted.within(target, layout.key_block, layout.value_block, itemsize, 16)


def layout_of(q: Any, k: Any, v: Any, *fixed: Any) -> Layout:
    (heads, key_size), kv_heads, value_size = q.shape[2:], k.shape[2], v.shape[3]
    return Layout(kv_heads, heads // kv_heads, key_size, value_size, _block(key_size), _block(value_size), *fixed)


def unsupported(q: Any, k: Any, v: Any, target: Target) -> str | None:
    layout = layout_of(q, k, v, *[0] * 9)
    if layout.kv_heads > (most := NUM_COUNTERS // MAX_CUT_SEQUENCES.value):
        return f"there can be at most {most} KV heads, not {layout.kv_heads}"
    if decode_blocks(layout, q.dtype.itemsize, target) and prefill_blocks(layout, q.dtype.itemsize, target):
        return None
    return f"{layout.group} heads of size {layout.key_size} in {q.dtype} do not fit in this GPU's shared memory"


def paged_attention(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Sequence[Tensor],
    group: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cos_table: Tensor | None = None,
    sin_table: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 0.0,
    chunk: int | None = None,
    slopes: Tensor | None = None,
    distance_bias: Tensor | None = None,
    *,
    delegate: Delegate | None = None,
) -> Tensor:
    positions, rows, _, tiles, counts, page_table = Step(*step)
    paging = (k_cache.shape[2], k_cache.stride(0), v_cache.stride(0))
    rotation = (0 if cos_table is None else cos_table.shape[1], interleaved)
    biases, extent = (None, 0) if distance_bias is None else (distance_bias.contiguous(), distance_bias.shape[3])
    layout = layout_of(q, k, v, *paging, *rotation, norm_eps, scale, window or 0, softcap or 0.0, bool(chunk), extent)
    out, tokens, target = q.new_empty((*q.shape[:3], layout.value_size)), q.shape[1], launch.target
    queries, all_delegated = q.new_empty(q.shape[1:]) if delegate else None, bool(delegate and delegate.takes_singles)
    q, k, v = (as_rows(x.flatten(2)) for x in (q, k, v))
    caches = (for_kernel(cache, target) for cache in (k_cache, v_cache))
    shared, width = (out, *caches, page_table[group], positions, rows, counts), page_table.shape[2]
    inputs = (cos_table, sin_table, q_norm, k_norm, q.stride(0), k.stride(0), v.stride(0), width)
    for_tiles = (tiles, sinks, slopes, biases, cos_table, sin_table, q_norm, q.stride(0), width)

    if len(tiles) or delegate:
        heads = min(power_of_2(layout.kv_heads), max(1, 1024 // layout.key_block))
        grid, options = (tokens, cdiv(layout.kv_heads, heads)), {"BH": heads, "SINGLES": all_delegated, "num_warps": 2}
        launch(append, grid, q, k, v, *shared, *inputs, queries, L=layout, **options)
    if delegate and queries is not None:
        delegate.attend(queries, k_cache, v_cache, out[0])
        if all_delegated:
            return out
    elif len(tiles) and tokens <= MAX_TOKENS.value:
        blocks = short_blocks(layout, q.element_size(), target)
        assert blocks is not None
        grid = (layout.kv_heads, cdiv(_SHORT_PROGRAMS * target.multiprocessors, layout.kv_heads))
        partials = q.new_empty(grid[0] * grid[1] * blocks.queries * (layout.value_block + 4), dtype=torch.float32)
        rest: tuple[Any, ...] = (*for_tiles, partials, launch.counters)
        launch(short_runs, grid, q, *shared, *rest, L=layout, **_SHORT_PIECES, **options_of(blocks))
    elif len(tiles):
        blocks = prefill_blocks(layout, q.element_size(), target)
        assert blocks is not None
        parts = cdiv(min(tokens, TILE_TOKENS) * layout.group, blocks.queries)
        grid = (layout.kv_heads * parts, min(len(tiles), tokens // TILE_TOKENS + SPARE_TILES))
        launch(prefill, grid, q, *shared, *for_tiles, L=layout, **options_of(blocks))

    blocks = decode_blocks(layout, q.element_size(), target, k_cache.element_size() == 1)
    assert blocks is not None
    wanted = cdiv(4 * target.multiprocessors, layout.kv_heads)
    cut = Cut(group, layout.page_size, layout.window, layout.chunked, blocks.keys, wanted, 2 + (layout.key_block <= 64))
    plans: dict[Any, Any] = step.plans if isinstance(step, PlannedStep) else {}
    if is_new := cut not in plans:
        plans[cut] = cut_contexts(launch, Step(*step), cut)
    programs, members = len(plans[cut]) * layout.kv_heads, power_of_2(layout.group)
    partials = q.new_empty(programs * members * (layout.value_block + 4), dtype=torch.float32)
    rest = (sinks, slopes, biases, *inputs, partials, launch.counters, plans[cut], int(is_new))
    launch(decode, (programs,), q, k, v, *shared[:4], *rest, L=layout, BG=members, **options_of(blocks))
    return out


def options_of(blocks: Blocks) -> dict[str, int]:
    return {"BQ": blocks.queries, "BT": blocks.keys, "num_warps": blocks.warps, "num_stages": blocks.stages}
