"""What requests give an encoder, and the pages that hold its results."""

import secrets
from typing import NamedTuple

import numpy as np
import torch

from autodeploy.custom_ops.step import SCRATCH_PAGE
from autodeploy.errors import OptionError
from autodeploy.runtime.tables import PageTables


class EncoderInput:
    """A copy of the features for an encoder. Requests that are given the same object share one run of the encoder.

    A tensor on a GPU is copied on the current stream, and the host does not wait for it.
    """

    def __init__(self, features: torch.Tensor | np.ndarray) -> None:
        if isinstance(features, np.ndarray) and features.dtype.kind == "f" and features.itemsize <= 8:
            features = torch.from_numpy(features.astype(features.dtype.newbyteorder("=")))
        if not isinstance(features, torch.Tensor) or not features.is_floating_point():
            raise OptionError(f"Features are a tensor or an array of floating-point numbers, not {features!r:.60}.")
        if features.layout != torch.strided or features.device.type not in ("cpu", "cuda"):
            raise OptionError("Features must be a dense tensor on a CPU or a CUDA device.")
        self.features = features.detach().clone(memory_format=torch.contiguous_format)
        self.key = secrets.token_bytes(32)
        self.ready = torch.cuda.current_stream(features.device).record_event() if features.is_cuda else None


class Source(NamedTuple):
    """A request's input for the encoder."""

    data: np.ndarray | EncoderInput
    """Token ids, or features."""
    length: int
    """Of the encoder's result."""
    key: bytes
    """Sources with the same key have the same result."""


class Unread(NamedTuple):
    source: Source
    pages: np.ndarray
    """(groups, count), which the encoder has yet to fill."""


class SourcePages:
    """They are shared by key while any row holds them, and can be found again until the pool needs them."""

    def __init__(self, tables: PageTables, tokens_per_step: int) -> None:
        self._tables, self._pool, self._tokens_per_step = tables, tables.pool, tokens_per_step
        self._held: dict[int, np.ndarray] = {}
        self._unread: list[Unread] = []
        self._unread_tokens = self.num_encoded = 0

    def fits(self, source: Source, spare_pages: int) -> bool:
        """Whether a row can be given `source` in this step."""
        found = np.array(self._pool.find(self._keys(source)))
        if SCRATCH_PAGE not in found:
            return int(np.count_nonzero(self._pool.holders[found] == 0)) <= spare_pages
        return len(found) <= spare_pages and self._unread_tokens + source.length <= self._tokens_per_step

    def attach(self, row: int, source: Source) -> None:
        keys, groups = self._keys(source), self._tables.paging.cross_groups
        pages = np.array(self._pool.find(keys), np.int32)
        if SCRATCH_PAGE in pages:
            pages = self._pool.take(len(keys))
            self._pool.name(pages.tolist(), keys)
            self._unread.append(Unread(source, pages.reshape(groups, -1)))
            self._unread_tokens += source.length
        else:
            self._pool.share(pages)
        self._held[row] = pages
        self._tables.point_at_source(row, source.key, source.length, pages.reshape(groups, -1))

    def detach(self, row: int) -> None:
        if row in self._held:
            self._pool.release(self._held.pop(row))

    def take_unread(self) -> list[Unread]:
        """The encoder must run on them before the next step, even if their rows are gone: their pages have keys."""
        unread, self._unread, self._unread_tokens = self._unread, [], 0
        self.num_encoded += len(unread)
        return unread

    def _keys(self, source: Source) -> list[bytes]:
        """Longer than those of a decoder's pages, so that the two never meet."""
        return [source.key + index.to_bytes(4) for index in range(self._tables.paging.source_pages(source.length))]
