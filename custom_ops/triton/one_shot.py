"""A sum over ranks in one kernel, with the residual and the norm: each rank reads every other's rows directly.

Each row counts its calls. A rank writes the row to its own mailbox, tells every rank the count, waits to be told as
much by all, and reads theirs. Mailboxes have two slots, used in turn: a rank cannot be two calls ahead of a reader.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.triton.common import wait_for_inputs
from autodeploy.custom_ops.triton.launcher import Launcher, as_rows, power_of_2

MAX_ROWS = 64
"""All of a call's programs must run at once. Beyond this, NCCL's smaller traffic wins anyway."""
MAX_RANKS = 8
_FLAG_BYTES = 4 * MAX_ROWS * MAX_RANKS


def shared_bytes(width: int, dtype: torch.dtype) -> int:
    """Of one rank's mailbox: a count for each row and rank, then the two slots. It must start as zeros."""
    return _FLAG_BYTES + 2 * MAX_ROWS * width * dtype.itemsize


class Mailboxes(NamedTuple):
    addresses: Tensor  # (ranks,) int64
    counts: Tensor  # (MAX_ROWS,) int32
    abandoned: Tensor  # (1,) int32: once it is set, no kernel waits, and results hold anything
    rank: int
    width: int
    dtype: torch.dtype

    @staticmethod
    def at(addresses: Sequence[int], rank: int, width: int, dtype: torch.dtype, device: torch.device) -> "Mailboxes":
        counts, abandoned = (torch.zeros(size, dtype=torch.int32, device=device) for size in (MAX_ROWS, 1))
        return Mailboxes(torch.tensor(addresses, device=device), counts, abandoned, rank, width, dtype)

    def fit(self, x: Tensor) -> bool:
        return x.dtype == self.dtype and x.shape[-1] <= self.width and x.numel() <= MAX_ROWS * x.shape[-1]


@triton.jit
def _one_shot(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    addresses: tl.tensor,
    counts: tl.tensor,
    abandoned: tl.tensor,
    eps: float,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROOM: tl.constexpr,
    FLAG_BYTES: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, ROOM)
    live, present = column < WIDTH, ranks < RANKS
    kind: tl.constexpr = x.dtype.element_ty
    wait_for_inputs(PDL)
    count = tl.load(counts + row) + 1
    slot = (2 * row + (count & 1)) * STRIDE + column
    own = tl.load(addresses + RANK)
    mailbox = tl.multiple_of((own + FLAG_BYTES).to(tl.pointer_type(kind)), 16)
    tl.store(mailbox + slot, tl.load(x + row * WIDTH + column, live), live)
    tl.debug_barrier()
    tl.store(counts + row, count)

    theirs = tl.load(addresses + ranks, present, 0).to(tl.pointer_type(tl.int32)) + row * ROOM + RANK
    tl.atomic_xchg(theirs, count, present, sem="release", scope="sys")
    flags, waiting = own.to(tl.pointer_type(tl.int32)) + row * ROOM + ranks, 1
    while waiting > 0:
        lead = tl.atomic_add(flags, 0, present, sem="acquire", scope="sys") - count  # a difference survives overflow
        waiting = tl.max((present & (lead < 0) & (tl.load(abandoned + ranks * 0, volatile=True) == 0)).to(tl.int32))
    tl.debug_barrier()

    values = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(RANKS):  # in one order, so that all ranks get the same bits
        mailbox = tl.multiple_of((tl.load(addresses + rank) + FLAG_BYTES).to(tl.pointer_type(kind)), 16)
        values += tl.load(mailbox + slot, live, 0.0, volatile=True).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(total + row * WIDTH + column, values, live)
    if normed is not None:
        values = values.to(kind).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        if weight is not None:
            if ROUND_FIRST:
                values = values.to(kind).to(tl.float32)
            values *= tl.load(weight + column, live, 0.0).to(tl.float32)
        tl.store(normed + row * WIDTH + column, values, live)


def _launch(
    launch: Launcher,
    boxes: Mailboxes,
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor],
    eps: float,
    round_first: bool,
) -> None:
    tensors = [None if x is None else x.contiguous() for x in tensors]  # type: ignore[assignment]
    rows, width = as_rows(tensors[-1]).shape
    sizes = {"RANK": boxes.rank, "RANKS": len(boxes.addresses), "ROOM": MAX_RANKS, "FLAG_BYTES": _FLAG_BYTES}
    sizes |= {"STRIDE": boxes.width, "WIDTH": width, "BLOCK": power_of_2(width)}
    warps = min(max(power_of_2(width) // 256, 4), 16)
    launch(_one_shot, (rows,), *tensors, *boxes[:3], eps, ROUND_FIRST=round_first, num_warps=warps, **sizes)


def all_reduce(launch: Launcher, boxes: Mailboxes, x: Tensor) -> Tensor:
    total = x.new_empty(x.shape)
    _launch(launch, boxes, (x, None, None, None, total), 0.0, False)
    return total


def all_reduce_rms_norm(
    launch: Launcher,
    boxes: Mailboxes,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:
    normed, total = x.new_empty(residual.shape), x.new_empty(residual.shape)
    _launch(launch, boxes, (x, residual, weight, normed, total), eps, round_first)
    return normed, total
