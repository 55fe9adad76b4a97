"""Runs an encoder on a batch of inputs, which leaves their keys and values for the decoder in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.cross import CROSS, SPAN_TOKENS
from autodeploy.runtime.config import Limits, Program
from autodeploy.runtime.graphs import token_counts
from autodeploy.runtime.sources import EncoderInput, Unread
from autodeploy.runtime.tables import ranges
from autodeploy.runtime.transfer import aligned_bounds, upload


@dataclass(frozen=True)
class Encoding:
    """A batch's padded size."""

    tokens: int


class Encoder:
    """Texts are packed into one flat batch, and features are stacked. Padding is zeros, and writes to scratch."""

    def __init__(self, program: Program, limits: Limits) -> None:
        assert program.encoder is not None and program.encoder_info is not None
        self._run, self._info, self._limits = program.encoder, program.encoder_info, limits
        self._groups, most = program.cache_layout.windows.count(CROSS), limits.max_encoder_tokens
        self._features = None
        if shape := self._info.features:
            count = most // self._info.length
            self._features = torch.zeros(count, *shape, dtype=self._info.dtype, device=program.device)
        sizes = range(self._info.length, most + 1, self._info.length) if shape else token_counts(most)
        self.sizes = [Encoding(tokens) for tokens in sizes]
        self._integers = torch.zeros(self._bounds(most)[-1][1], dtype=torch.int64, device=program.device)

    def telling_sizes(self) -> list[Encoding]:
        """Those at which the choice of kernels can change. cuDNN makes a plan for each number of features."""
        return [x for x in self.sizes if self._info.features or x.tokens.bit_count() == 1 or x == self.sizes[-1]]

    def _bounds(self, tokens: int) -> list[tuple[int, int]]:
        """Of slots, ids, positions and spans."""
        texts = 0 if self._info.features else tokens
        spans = min(texts, self._limits.max_batch_size + texts // SPAN_TOKENS)
        return aligned_bounds((self._groups * tokens, texts, texts, 4 * spans))

    def stage(self, unread: Sequence[Unread]) -> Encoding:
        lengths = np.array([source.length for source, _ in unread])
        count, page_size = int(lengths.sum()), self._limits.page_size
        size = next(x for x in self.sizes if x.tokens >= count) if self._limits.padded_sizes else Encoding(count)
        bounds = self._bounds(size.tokens)
        host = np.zeros(bounds[-1][1], np.int64)
        slots, ids, positions, spans = (host[start:end] for start, end in bounds)
        within = ranges(np.zeros_like(lengths), lengths)
        pages = np.concatenate([own.repeat(page_size, 1)[:, : source.length] for source, own in unread], 1)
        slots.reshape(self._groups, -1)[:, :count] = pages.astype(np.int64) * page_size + within % page_size
        if self._features is None:
            ids[:count], positions[:count] = np.concatenate([np.asarray(source.data) for source, _ in unread]), within
            own = _spans(lengths)
            spans[: own.size] = own.reshape(-1)
        else:
            for place, (source, _) in zip(self._features, unread, strict=False):
                assert isinstance(source.data, EncoderInput)
                _copy_features(place, source.data)
        self._integers[: len(host)].copy_(upload(host, self._integers.device))
        return size

    def __call__(self, size: Encoding, caches: Sequence[Tensor]) -> None:
        slots, ids, positions, spans = (self._integers[start:end] for start, end in self._bounds(size.tokens))
        inputs = [ids[None], positions[None]]
        if self._features is not None:
            inputs = [self._features[: size.tokens // self._info.length]]
        self._run(*inputs, caches, spans.view(-1, 4), slots.view(self._groups, -1))


def _spans(lengths: np.ndarray) -> np.ndarray:
    """As `encoder_attention` takes them."""
    counts = (lengths + SPAN_TOKENS - 1) // SPAN_TOKENS
    ends = lengths.cumsum().repeat(counts)
    starts = ends - lengths.repeat(counts)
    firsts = starts + SPAN_TOKENS * ranges(np.zeros_like(counts), counts)
    return np.stack((firsts, np.minimum(firsts + SPAN_TOKENS, ends), starts, ends), 1)


def _copy_features(place: Tensor, given: EncoderInput) -> None:
    features = given.features
    if given.ready is not None:
        stream = torch.cuda.current_stream(features.device)
        stream.wait_event(given.ready)
        features.record_stream(stream)  # a cancelled request may free them before the copy has run
    elif place.is_cuda:
        features = features.pin_memory().to(place.device, non_blocking=True)
    place.copy_(features, non_blocking=place.is_cuda)
