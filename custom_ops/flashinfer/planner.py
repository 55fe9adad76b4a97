"""FlashInfer schedules its work on the host, so each step is planned before it runs."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.flashinfer.kinds import Kind
from autodeploy.custom_ops.step import SCRATCH_ROW
from autodeploy.custom_ops.triton.attention import Delegate
from autodeploy.custom_ops.triton.launcher import Target, cdiv

_LONG_MEAN_KEYS = 768  # seen by a prompt token. Below it, the extra pass over the queries costs what is gained.
_LONG_PAIRS = 2**22  # of a token and a key. Below it, launching without a graph costs what is gained.
_PLAN_BYTES = 2**20  # of a decode step, at the largest batch


class Runs(NamedTuple):
    """Sequences whose new tokens follow one another in the flat batch."""

    bounds: np.ndarray  # (sequences + 1,) token indices
    rows: np.ndarray
    lengths: np.ndarray  # with the new tokens

    @staticmethod
    def split(positions: np.ndarray, rows: np.ndarray, num_singles: int) -> "tuple[Runs, Runs]":
        """A step's single tokens, and its longer runs."""
        end = num_singles + np.count_nonzero(rows[num_singles:] != SCRATCH_ROW)
        longer = num_singles + np.flatnonzero(np.diff(rows[num_singles:end], prepend=-1, append=-2))
        singles, prompts = (
            Runs(x, rows[x[:-1]], positions[x[1:] - 1] + 1) for x in (np.arange(num_singles + 1), longer)
        )
        return singles, prompts

    def are_long(self) -> bool:
        counts = np.diff(self.bounds)
        pairs = (counts * (self.lengths - counts // 2)).sum()
        return bool(pairs >= max(_LONG_PAIRS, _LONG_MEAN_KEYS * counts.sum()))

    def pages(self, window: int | None, page_size: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the pages in view are in a page table of that width, and how many each sequence has."""
        earliest = self.lengths - np.diff(self.bounds) - (window or 0) + 1
        firsts = np.maximum(earliest, 0) // page_size if window else 0
        counts = -(-self.lengths // page_size) - firsts
        return np.arange(counts.sum()) + (self.rows * width + firsts - counts.cumsum() + counts).repeat(counts), counts


class Sizes(NamedTuple):
    page_size: int
    largest_graph: int
    """Of the decode steps that are captured. 0: none are."""


class Planner:
    """With `everything`, FlashInfer runs all attention. Otherwise it runs only long prompts, where it is faster.

    Its decode steps replay from CUDA graphs. Its steps with prompts do not: a graph's plan must allow for the worst
    case, which takes gigabytes.
    """

    def __init__(
        self, kinds: Collection[Kind], sizes: Sizes, target: Target, device: torch.device, everything: bool
    ) -> None:
        self._kinds, self._page_size, self._everything = kinds, sizes.page_size, everything
        self._has_graphs, self._is_warm = sizes.largest_graph > 0, False
        self._prompt_backend = "fa3" if target.capability == 90 else "fa2"
        largest_graph = sizes.largest_graph if everything else 0
        scratch = max(_scratch_bytes(kind, largest_graph, device) for kind in kinds)
        self._scratch = torch.zeros(scratch, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[Kind, str, int], Any] = {}
        self._shared: dict[Kind, tuple[Tensor, Tensor]] = {}
        self._copied = torch.cuda.Event()
        self.delegates: dict[Kind, Delegate] = {}
        """For the step that was planned last."""

    def __call__(self, positions: np.ndarray, rows: np.ndarray, num_singles: int | None, page_table: Tensor) -> bool:
        """Plan a step, and say whether a graph may hold it. `num_singles` is None for a step of nothing else."""
        self.delegates = {}
        if num_singles is None and not self._everything:
            return True
        singles, prompts = Runs.split(positions, rows, len(rows) if num_singles is None else num_singles)
        if not (self._everything or prompts.are_long()) and self._is_warm:
            return True
        self._is_warm = True  # start-up's first step is delegated, so that the append for it is compiled then
        in_graph = num_singles is None and self._has_graphs
        parts = [("singles", singles)] * self._everything + [("prompts", prompts)]
        self._copied.synchronize()  # FlashInfer 0.6 writes each plan over the last one, in pinned memory
        for kind in self._kinds:
            planned = [
                (self._plan(kind, role, runs, page_table, in_graph), slice(*runs.bounds[[0, -1]].tolist()))
                for role, runs in parts
                if len(runs.rows)
            ]
            self.delegates[kind] = Delegate(functools.partial(_attend, planned), self._everything)
        self._copied.record()
        return in_graph

    def load_modules(self) -> None:
        """FlashInfer compiles any that it has not built yet, which takes minutes."""
        one = Runs(np.arange(2), np.array([SCRATCH_ROW]), np.array([1]))
        table = self._scratch.new_zeros((1 + max(kind.group for kind in self._kinds), 1, 1), dtype=torch.int32)
        for kind in self._kinds:
            for role in ["singles"] * self._everything + ["prompts"]:
                self._plan(kind, role, one, table, False)
        torch.cuda.current_stream().synchronize()

    def _plan(self, kind: Kind, role: str, runs: Runs, page_table: Tensor, in_graph: bool) -> Any:
        table, key = page_table[kind.group], (kind, role, len(runs.rows) * in_graph)
        if in_graph and kind in self._shared and len(self._shared[kind][0]) < table.numel():
            self._wrappers = {other: x for other, x in self._wrappers.items() if not other[2]}
            self._shared.clear()  # they served the small table of the start, before any capture
        if key not in self._wrappers:
            self._wrappers[key] = self._wrapper(*key, table.numel())
        places, counts = runs.pages(kind.window, self._page_size, table.shape[1])
        self._wrappers[key].plan(
            _pinned(runs.bounds - runs.bounds[0]),
            _pinned(np.concatenate(([0], counts.cumsum()))),
            table.view(-1).index_select(0, _pinned(places).to(table.device, non_blocking=True)),
            _pinned((runs.lengths - 1) % self._page_size + 1),
            kind.heads,
            kind.kv_heads,
            kind.size,
            self._page_size,
            causal=True,
            sm_scale=kind.scale,
            window_left=(kind.window or 0) - 1,
            logits_soft_cap=kind.softcap,
            q_data_type=kind.dtype,
        )
        return self._wrappers[key]

    def _wrapper(self, kind: Kind, role: str, graph_size: int, table_size: int) -> Any:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper

        if not graph_size:
            return Wrapper(self._scratch, "HND", backend=self._prompt_backend if role == "prompts" else "fa2")
        integers = functools.partial(self._scratch.new_zeros, dtype=torch.int32)
        if kind not in self._shared:  # by the graphs of all sizes
            self._shared[kind] = integers(table_size), self._scratch.new_zeros(_PLAN_BYTES)
        pages, plan = self._shared[kind]
        buffers = (integers(graph_size + 1), integers(graph_size + 1), pages, integers(graph_size))
        wrapper = Wrapper(self._scratch, "HND", True, *buffers, backend="fa2")
        wrapper.reset_workspace_buffer(self._scratch, plan)
        return wrapper


def _attend(planned: list[tuple[Any, slice]], q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor) -> None:
    for wrapper, tokens in planned:
        # Dependent launch is off: its kernels would not wait for ours.
        wrapper.run(q[tokens], (k_cache, v_cache), out=out[tokens], enable_pdl=False)


def _pinned(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).pin_memory()


def _scratch_bytes(kind: Kind, max_batch_size: int, device: torch.device) -> int:
    """FlashInfer's partial results: in a graph of the largest batch, or with prompts cut to fill the GPU."""
    members = kind.heads // kind.kv_heads
    lines = 16 if members <= 16 else 64 if members <= 64 else 128
    in_graph = kind.heads * lines * (max_batch_size + cdiv(max_batch_size * members, lines))
    return 4 * (kind.size + 2) * max(in_graph, members * 128 * 2 * Target.of(device).multiprocessors)
