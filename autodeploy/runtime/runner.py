"""Runs steps on the device. Launching one never waits for the device."""

import bisect
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.paged import PlannedStep
from autodeploy.runtime.config import Limits, Planner, Program
from autodeploy.runtime.encoder import Encoder, Encoding
from autodeploy.runtime.graphs import Graphs, batch_sizes, token_counts
from autodeploy.runtime.sampler import MAX_SCORES, PLAIN, Sampler, Stages
from autodeploy.runtime.scheduler import Batch
from autodeploy.runtime.sources import Unread
from autodeploy.runtime.staging import Shape, Staging
from autodeploy.runtime.streams import lend_stream
from autodeploy.runtime.tables import Paging
from autodeploy.runtime.transfer import Downloads, upload

Edit = Callable[[Tensor, int], None]
_NO_TOKENS = np.empty(0, np.int64)


@dataclass(slots=True)
class Launched:
    batch: Batch
    tokens: np.ndarray
    scores: np.ndarray | None
    done: Any
    waited_s: float | None = None
    """For the device. The engine sets it once it has delivered the step."""

    def wait(self) -> tuple[np.ndarray, np.ndarray | None]:
        """A token, and perhaps a line of scores, for each pick."""
        if self.done is not None:
            self.done.synchronize()
        return self.tokens[: len(self.batch.picks)], self.scores


class Runner:
    """A step is the body on all tokens, then the head and the sampler on the picks. Each is padded on its own."""

    def __init__(self, program: Program, limits: Limits, planner: Planner | None = None) -> None:
        self._program, self._limits, self._planner = program, limits, planner
        device, num_rows = program.device, limits.max_batch_size + 1
        self.stream = lend_stream(device, self) if device.type == "cuda" else None
        with self.on_device():
            self._staging = Staging(limits, device)
            self._tokens = Downloads(limits.max_logit_rows, torch.int64, device)
            self._scores = Downloads(limits.max_logit_rows * MAX_SCORES, torch.float32, device)
            # One gather from here gives every input token, whether the host knew it or not.
            self._feed = torch.arange(program.vocab_size + num_rows, device=device) % program.vocab_size
            self.sampler = Sampler(program.kernel_for, self._feed[program.vocab_size :], program.logits_width)
            self._encoder = Encoder(program, limits) if program.encoder else None
        self._handed: list[Tensor] = []
        self._graphs: Graphs | None = None
        self._events = [torch.cuda.Event() if self.stream else None for _ in range(2)]
        self._decode_sizes = self._line_counts = self._mixed_sizes = list(limits.padded_sizes)
        if limits.padded_sizes:
            verified = min(limits.max_drafting_batch_size * (limits.max_draft_len + 1), limits.max_logit_rows)
            self._line_counts = sorted({*limits.padded_sizes, *batch_sizes(verified), limits.max_logit_rows} - {0})
            self._mixed_sizes = token_counts(limits.max_num_tokens)
        self.allocate(1, 1)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Everything that touches the runner's tensors happens inside this, on its own stream."""
        with torch.inference_mode():
            if self.stream is None:
                yield
            else:
                with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
                    torch.cuda.current_blas_handle()  # or a capture would make this thread's workspace, in its pool
                    yield

    def allocate(self, num_pages: int, max_seq_len: int, paging: Paging | None = None) -> None:
        """`paging` is the scheduler's, if that is not the one that this program's cache calls for."""
        layout, device, size = self._program.cache_layout, self._program.device, self._limits.page_size
        shape = (paging or Paging.of(layout, self._limits)).table_shape(self._limits.max_batch_size + 1, max_seq_len)
        with self.on_device():
            self.caches = layout.allocate(num_pages, size, device)
            self._page_table = torch.zeros(shape, dtype=torch.int32, device=device)

    def plan(self) -> dict[Hashable, Callable[[], Any]]:
        """Every plain step that padding allows."""
        encodings = self._encodings(self._encoder.sizes) if self._encoder else {}
        return encodings | self._steps(self._mixed_sizes, self._decode_sizes, self._line_counts)

    def _encodings(self, sizes: list[Encoding]) -> dict[Hashable, Callable[[], Any]]:
        return {size: functools.partial(self._encode, size) for size in reversed(sizes)}

    def _steps(self, mixed: list[int], decode: list[int], lines: list[int]) -> dict[Hashable, Callable[[], Any]]:
        """Largest first, so that the others reuse its memory."""
        shapes = sorted(
            [*(Shape(size, True) for size in mixed), *(Shape(size, False) for size in decode)], reverse=True
        )
        steps: dict[Hashable, Callable[[], Any]] = {shape: functools.partial(self._body, shape) for shape in shapes}
        return steps | {(count, PLAIN): functools.partial(self._head, count, PLAIN) for count in reversed(lines)}

    def visit_sizes(self) -> None:
        """Run a step of padding at each size where the choice of kernels can change."""
        limits = self._limits
        most = (limits.max_num_tokens, min(limits.max_batch_size, limits.max_num_tokens), limits.max_logit_rows)
        powers = [2**power for power in range(20 if self.stream else 1)]
        sizes = (
            [*(size for size in powers if least <= size < limit), limit]
            for least, limit in zip((16, 1, 1), most, strict=True)
        )
        encodings = (
            self._encodings(self._encoder.telling_sizes()[: None if self.stream else 1]) if self._encoder else {}
        )
        with self.on_device():
            for key, function in (encodings | self._steps(*sizes)).items():
                self._prepare(key)
                function()

    def rehearse(self) -> None:
        """Run the largest step, all padding. The memory that it takes stays in torch's cache."""
        with self.on_device():
            if self._encoder:
                self._encode(self._encoder.sizes[-1])
            self._prepare(largest := Shape(self._limits.max_num_tokens, True))
            self._body(largest)
            self._head(self._limits.max_logit_rows, PLAIN)

    def capture(self, on_progress: Callable[[int], None] = lambda count: None) -> None:
        with self.on_device():
            self._graphs = Graphs()
            for key, function in self.plan().items():
                if self._prepare(key):
                    self._graphs.capture(key, function)
                on_progress(1)

    def encode(self, unread: list[Unread]) -> None:
        """Call within `on_device`, before launching a step that reads these inputs' pages."""
        assert self._encoder is not None
        size = self._encoder.stage(unread)
        self._graphs.replay(size) if self._graphs else self._encode(size)

    def _encode(self, size: Encoding) -> None:
        assert self._encoder is not None
        self._encoder(size, self.caches)

    def launch(self, batch: Batch, edit: Edit | None = None) -> Launched:
        """Call within `on_device`, with at most one earlier step not yet waited for."""
        count, mixed = len(batch.sources), batch.chunks is not None
        mixed = mixed or (bool(self._decode_sizes) and count > self._decode_sizes[-1])
        shape = Shape(_round_up(count, self._mixed_sizes if mixed else self._decode_sizes), mixed)
        lines = len(batch.picks) and _round_up(len(batch.picks), self._line_counts)
        stages = self.sampler.describe(batch, self._staging.write(batch, shape, lines))
        self._share(batch, stages, edit)
        self._staging.send()
        if batch.page_changes is not None:
            indices, pages = upload(batch.page_changes, self._program.device)
            self._page_table.put_(indices, pages.int())

        tokens, scores = _NO_TOKENS, None
        self._graphs.replay(shape) if self._prepare(shape) and self._graphs else self._body(shape)
        if lines:
            sampled, scored = (
                self._replay_head(lines, stages) if self._graphs and not edit else self._head(lines, stages, edit)
            )
            tokens, scores = self._tokens(sampled), None if scored is None else self._scores(scored)
        self._events.reverse()
        if done := self._events[0]:
            done.record(self.stream)
        return Launched(batch, tokens, scores, done)

    def _share(self, batch: Batch, stages: Stages, edit: Edit | None) -> None:
        """Where the leader of several ranks hands the step to the others."""

    def _prepare(self, key: Hashable) -> bool:
        """Let the planner see the staged step. Returns whether a graph may run it."""
        if self._planner is None or not isinstance(key, Shape):
            return True
        fields = self._staging.host_fields(key)
        num_singles = int(fields.counts[0]) if key.mixed else None
        return self._planner(fields.positions, fields.rows, num_singles, self._page_table)

    def _replay_head(self, lines: int, stages: Stages) -> Any:
        assert self._graphs is not None
        if (lines, stages) not in self._graphs:
            self._graphs.capture((lines, stages), lambda: self._head(lines, stages))
        return self._graphs.replay((lines, stages))

    def _body(self, shape: Shape) -> None:
        counts, sources, positions, rows, picks, tiles = self._staging.fields(shape)
        step = PlannedStep(positions, rows, rows[: self._limits.max_batch_size], tiles, counts, self._page_table)
        values = self._program.body(self._feed.take(sources)[None], positions[None], step, self.caches)
        axes = self._program.token_axes
        if not self._handed:
            sizes = (
                (*x.shape[:axis], self._limits.max_logit_rows, *x.shape[axis + 1 :])
                for x, axis in zip(values, axes, strict=True)
            )
            self._handed = [x.new_zeros(size) for x, size in zip(values, sizes, strict=True)]
        for value, handed, axis in zip(values, self._handed, axes, strict=True):
            if shape.mixed:
                torch.index_select(value, axis, picks, out=handed.narrow(axis, 0, len(picks)))
            else:
                handed.narrow(axis, 0, shape.tokens).copy_(value)

    def _head(self, lines: int, stages: Stages, edit: Edit | None = None) -> tuple[Tensor, Tensor | None]:
        values = [x.narrow(axis, 0, lines) for x, axis in zip(self._handed, self._program.token_axes, strict=True)]
        logits = self._program.head(*values)[0, :, : self._program.logits_width]
        return self.sampler(logits, self._staging.draws(lines), stages, edit)


def _round_up(count: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)] if sizes else count
