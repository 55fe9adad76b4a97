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
STATE_LINE = 512
"""Elements of recurrent state that always lie in one page, if they start at a multiple of this."""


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
    page_table: Tensor  # (groups, rows, pages) int32; the pages of recurrent state, if any, are the last group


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
    A sequence's recurrent state is one float32 array for all layers, which takes a fixed number of those same pages.
    """

    layers: tuple[LayerCache, ...]
    dtype: torch.dtype
    states: tuple[int, ...] = ()
    """The elements that each recurrent op keeps for a sequence, in multiples of `STATE_LINE`."""
    switch: int = 0
    restarts: bool = False
    """As given to `sequence_lengths`, which then has a group of its own after those of attention. 0: it is not used."""

    @cached_property
    def depth(self) -> int:
        """Layers per group: the most that leaves under a sixteenth of the pool unused."""
        counts = Counter(layer.window for layer in self.layers).values()
        sizes = range(max(counts, default=1), 0, -1)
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

    @cached_property
    def _widths(self) -> list[int]:
        """A token's elements at each place of a page, as keys and then as values: the most that any group needs."""
        widths = [0] * (2 * self.depth)
        for layer, (_, place) in zip(self.layers, self.places, strict=True):
            for index, size in ((place, layer.key_size), (self.depth + place, layer.value_size)):
                widths[index] = max(widths[index], layer.kv_heads * size)
        return widths

    def page_bytes(self, page_size: int) -> int:
        if not self.layers:
            return self.state_bytes
        unit = 4 * STATE_LINE if self.states else 1
        return -(-page_size * self.token_bytes // unit) * unit

    @property
    def state_bytes(self) -> int:
        """For each sequence."""
        return 4 * sum(self.states)

    @property
    def token_bytes(self) -> int:
        """In each group."""
        return sum(self._widths) * self.dtype.itemsize

    def state_pages(self, page_size: int) -> int:
        return -(-self.state_bytes // self.page_bytes(page_size))

    def allocate(self, num_pages: int, page_size: int, device: torch.device) -> list[Tensor]:
        """Keys, then values, for each layer in turn: uninitialised (pages, heads, page_size, size) views.

        With recurrent state, a last (pages, elements) tensor is the same memory as float32.
        """
        sizes = [page_size * width for width in self._widths]
        if self.states:
            pool = [torch.empty(num_pages, self.page_bytes(page_size) // 4, dtype=torch.float32, device=device)]
            slabs = list(pool[0].view(self.dtype)[:, : sum(sizes)].split(sizes, 1))
        else:
            pool, slabs = [], [torch.empty(num_pages, size, dtype=self.dtype, device=device) for size in sizes]
        return [
            slab[:, : layer.kv_heads * page_size * size].unflatten(1, (layer.kv_heads, page_size, size))
            for layer, (_, place) in zip(self.layers, self.places, strict=True)
            for slab, size in ((slabs[place], layer.key_size), (slabs[self.depth + place], layer.value_size))
        ] + pool

    def for_one_sequence(self, length: int, device: torch.device) -> tuple[Step, list[Tensor]]:
        """A step and an empty cache with which a cached graph computes one whole sequence."""
        groups, state_pages = len(self.windows), self.state_pages(length)
        table = torch.zeros(groups + bool(self.switch) + bool(state_pages), 2, max(state_pages, 1), dtype=torch.int32)
        table[:groups, 1, 0] = torch.arange(1, groups + 1)
        table[groups:, 1, 0] = length
        table[-1, 1, :state_pages] = groups + 1 + torch.arange(state_pages)
        tiles = torch.tensor([(first, min(TILE_TOKENS, length - first)) for first in range(0, length, TILE_TOKENS)])
        rows = torch.ones(length, dtype=torch.int64)
        step = (torch.arange(length), rows, rows[:1], tiles, torch.tensor([0, len(tiles)]), table)
        return Step(*(x.to(device) for x in step)), self.allocate(groups + state_pages + 1, length, device)
