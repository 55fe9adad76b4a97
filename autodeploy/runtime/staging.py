"""One buffer carries a whole step to the device. Every padded element of it is rewritten on every step."""

from typing import Any, NamedTuple

import numpy as np
import torch

from autodeploy.custom_ops.sampling import Draw
from autodeploy.custom_ops.step import SCRATCH_ROW, TILE_TOKENS
from autodeploy.runtime.config import Limits
from autodeploy.runtime.scheduler import Batch
from autodeploy.runtime.tables import ranges
from autodeploy.runtime.transfer import aligned_bounds

assert SCRATCH_ROW == 0, "padding is written as zeros"


class Shape(NamedTuple):
    """A step's padded size."""

    tokens: int
    mixed: bool
    """Whether it has room for tiles."""


class Fields(NamedTuple):
    """Views of a buffer, as NumPy arrays or as tensors."""

    counts: Any
    sources: Any
    positions: Any
    rows: Any
    picks: Any
    tiles: Any


class Staging:
    """The buffer is `[draws | fields]`. Draws end, and fields start, at a fixed place, so one copy covers any sizes."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._limits = limits
        self._middle = limits.max_logit_rows * len(Draw)
        size = self._bounds(Shape(limits.max_num_tokens, True))[-1][1]
        self._device = torch.zeros(size, dtype=torch.int64, device=device)
        # Two, because the previous step's copy may not have run yet. The one before that has.
        self._hosts = [torch.zeros(size, dtype=torch.int64, pin_memory=device.type == "cuda") for _ in range(2)]
        self._turn = 0
        self._copy = (self._device, self._hosts[0])
        self._views: dict[tuple[int, Shape, int], Any] = {}

    def _bounds(self, shape: Shape) -> list[tuple[int, int]]:
        tokens, limits = shape.tokens, self._limits
        tiles = min(tokens, limits.max_batch_size + tokens // TILE_TOKENS) if shape.mixed else 0
        return aligned_bounds((2, tokens, tokens, tokens, min(tokens, limits.max_logit_rows), 2 * tiles), self._middle)

    def _fields(self, buffer: Any, shape: Shape) -> Fields:
        *flat, tiles = (buffer[start:end] for start, end in self._bounds(shape))
        return Fields._make((*flat, tiles.reshape(len(tiles) // 2, 2)))

    def _draws(self, buffer: torch.Tensor, lines: int) -> torch.Tensor:
        return buffer[self._middle - lines * len(Draw) : self._middle].view(torch.float64).view(lines, len(Draw))

    def fields(self, shape: Shape) -> Fields:
        return self._fields(self._device, shape)

    def host_fields(self, shape: Shape) -> Fields:
        """Of the step that was written last."""
        return self._fields(self._hosts[self._turn].numpy(), shape)

    def draws(self, lines: int) -> torch.Tensor:
        return self._draws(self._device, lines)

    def write(self, batch: Batch, shape: Shape, lines: int) -> np.ndarray:
        """Stage the batch. Returns the draws, for the sampler to fill before `send`."""
        self._turn ^= 1
        key = (self._turn, shape, lines)
        if (views := self._views.get(key)) is None:
            host, end = self._hosts[self._turn], self._bounds(shape)[-1][1]
            used = slice(self._middle - lines * len(Draw), end)
            arrays = (
                host.numpy()[self._middle : end],
                self._fields(host.numpy(), shape),
                self._draws(host, lines).numpy(),
            )
            views = (*arrays, (self._device[used], host[used]))
            if self._limits.padded_sizes:
                self._views[key] = views
        whole, fields, draws, self._copy = views
        count = len(batch.sources)
        whole.fill(0)
        fields.sources[:count], fields.positions[:count], fields.rows[:count] = (
            batch.sources,
            batch.positions,
            batch.rows,
        )
        fields.picks[: len(batch.picks)] = batch.picks
        fields.counts[0] = batch.num_singles if shape.mixed else shape.tokens
        if batch.chunks is not None:
            tiles = _tiles(batch.chunks, batch.num_singles, batch.positions)
            fields.tiles[: len(tiles)], fields.counts[1] = tiles, len(tiles)
        return draws

    def send(self) -> None:
        self._copy[0].copy_(self._copy[1], non_blocking=True)


def _tiles(chunks: np.ndarray, start: int, positions: np.ndarray) -> np.ndarray:
    """(first token, count) pairs. Those with the most keys go first, so that the short ones fill in at the end."""
    ends, per_chunk = start + chunks.cumsum(), (chunks + TILE_TOKENS - 1) // TILE_TOKENS
    firsts = (ends - chunks).repeat(per_chunk) + TILE_TOKENS * ranges(np.zeros_like(chunks), per_chunk)
    counts = np.minimum(ends.repeat(per_chunk) - firsts, TILE_TOKENS)
    return np.stack((firsts, counts), 1)[np.argsort(-positions[firsts], kind="stable")]
