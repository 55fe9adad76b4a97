"""What cached ops know about one step of the engine, and how the cache is laid out."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

SCRATCH_PAGE = 0
SCRATCH_ROW = 0
TILE_TOKENS = 128


class Step(NamedTuple):
    """Where each token of a flat batch belongs. All on the device, so that a CUDA graph can replay with new values.

    Tokens come in three runs: sequences with a single new token, then longer runs of consecutive tokens cut into
    tiles, then padding. Padding has the scratch row, whose table holds only the scratch page, and position 0.
    A step with no room for tiles has only singles, and counts its padding among them.
    """

    positions: Tensor  # (tokens,) int64
    rows: Tensor  # (tokens,) int64: each token's row of the page table
    single_rows: Tensor  # the start of `rows`; its length bounds the number of singles
    tiles: Tensor  # (room, 2) int64: first token and token count, at most TILE_TOKENS; costliest first
    counts: Tensor  # (2,) int64: singles, tiles
    page_table: Tensor  # (groups, rows, pages) int32


@dataclass(frozen=True)
class LayerCache:
    """What one attention op keeps for each token."""

    kv_heads: int
    key_size: int
    value_size: int
    window: int | None


@dataclass(frozen=True)
class CacheLayout:
    """Layers in groups that share a page table. All groups draw on one pool of equal pages.

    A page holds `depth` layers of one group, so a windowed group's page can serve a full group once it is given back.
    """

    layers: tuple[LayerCache, ...]
    dtype: torch.dtype

    @cached_property
    def depth(self) -> int:
        """Layers per group: the most that leaves under a sixteenth of the pool unused."""
        counts = Counter(layer.window for layer in self.layers).values()
        sizes = range(max(counts), 0, -1)
        return next(size for size in sizes if sum(-count % size for count in counts) * 16 <= len(self.layers))

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each layer's group, and its place within that group's pages."""
        seen: Counter[int | None] = Counter()
        groups: dict[tuple[int | None, int], int] = {}
        places = []
        for layer in self.layers:
            nth_group, place = divmod(seen[layer.window], self.depth)
            seen[layer.window] += 1
            places.append((groups.setdefault((layer.window, nth_group), len(groups)), place))
        return places

    @property
    def windows(self) -> list[int | None]:
        """Each group's window."""
        return list({group: layer.window for layer, (group, _) in zip(self.layers, self.places, strict=True)}.values())

    @property
    def _widths(self) -> tuple[int, int]:
        return max(c.kv_heads * c.key_size for c in self.layers), max(c.kv_heads * c.value_size for c in self.layers)

    def page_bytes(self, page_size: int) -> int:
        return self.depth * page_size * sum(self._widths) * self.dtype.itemsize

    def allocate(self, num_pages: int, page_size: int, device: torch.device) -> list[Tensor]:
        """Keys, then values, for each layer in turn: uninitialised (pages, heads, page_size, size) views."""
        keys, values = (
            [torch.empty(num_pages, page_size * width, dtype=self.dtype, device=device) for _ in range(self.depth)]
            for width in self._widths
        )
        return [
            slab[place][:, : layer.kv_heads * page_size * size].unflatten(1, (layer.kv_heads, page_size, size))
            for layer, (_, place) in zip(self.layers, self.places, strict=True)
            for slab, size in ((keys, layer.key_size), (values, layer.value_size))
        ]

    def for_one_sequence(self, length: int, device: torch.device) -> tuple[Step, list[Tensor]]:
        """A step and an empty cache with which a cached graph computes one whole sequence."""
        groups = len(self.windows)
        table = torch.zeros(groups, 2, 1, dtype=torch.int32)
        table[:, 1, 0] = torch.arange(1, groups + 1)
        tiles = torch.tensor([(first, min(TILE_TOKENS, length - first)) for first in range(0, length, TILE_TOKENS)])
        rows = torch.ones(length, dtype=torch.int64)
        step = (torch.arange(length), rows, rows[:1], tiles, torch.tensor([0, len(tiles)]), table)
        return Step(*(x.to(device) for x in step)), self.allocate(groups + 1, length, device)
