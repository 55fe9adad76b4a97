"""Reads each library's arrangement of codes, scales and zero points as a `QuantisedMatrix`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.quantised import QuantisedMatrix, to_fp8
from autodeploy.errors import ModelLoadError
from autodeploy.weights.recipes import Form, Quantised, Rows

Read = Callable[[Any], Tensor]
"""A recipe's value."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbours is in their word
_ONE_IN_EACH = 0x11111111
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def nibbles(words: Tensor) -> Tensor:
    """The last axis in fours of bits, lowest first."""
    pairs = _bytes(words)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def paired(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def unpack(source: Quantised, rows: Rows, read: Read, device: torch.device) -> QuantisedMatrix:
    """`rows` with all their columns, on `device`. Other rows are not read."""
    form, layout, picked = source.form, source.layout, slice(rows.start, rows.stop, rows.step)
    *_, height, width = source.shape

    def across(words: Tensor) -> Tensor:
        """From words that each hold eight neighbouring rows, along their last axis."""
        words = words[:, rows.start // 8 : -(-rows.stop // 8)].to(device)
        # GPTQ's first format stores each zero point less 1, and a 0 borrows from its neighbour.
        fours = nibbles(words + _ONE_IN_EACH if layout == "gptq" else words)
        fours = fours.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) if layout == "awq" else fours
        return fours[:, rows.start % 8 :: rows.step][:, : len(rows)].T

    codes, scales, zeros = read(source.codes), read(source.scales), read(source.zeros) if source.zeros else None
    if layout == "rows":
        codes = (codes[rows.matrix] if len(source.shape) == 3 else codes)[picked].flatten(1).to(device)
        codes = codes if form.kind == "fp8" else _bytes(codes)[:, : width // 2]
        scales = scales.reshape(-1, -(-height // source.block), -(-width // (form.group or width)))
        scales = scales[rows.matrix % len(scales)][torch.arange(height)[picked] // source.block]
        zeros = None if zeros is None else across(zeros.T)
    else:
        codes = paired(across(codes)) if layout == "awq" else _bytes(codes[:, picked].to(device).T)
        scales, zeros = scales[:, picked].T, None if zeros is None else across(zeros)
    if zeros is not None and not form.has_zeros:
        if bool((zeros != 8).any()):
            raise ModelLoadError(
                f"{_key(source.zeros)} holds zero points other than 8, but the config says that the weights are "
                "symmetric. Check its sym and checkpoint_format."
            )
        zeros = None
    order = column_order(source, read) if source.groups else None
    order = order.to(device) if order is not None and form.order else None
    if order is not None:
        codes = paired(nibbles(codes)[:, order])
    return QuantisedMatrix(form.kind, codes, scales.to(device), form.group or width, zeros, order)


def _key(recipe: Any) -> str:
    return recipe.key


def column_order(source: Any, read: Read) -> Tensor:
    """The inputs, sorted by their groups."""
    width = source.shape[-1]
    if source.groups is None:  # only random weights then have an order
        generator = torch.Generator().manual_seed(0)
        return torch.randperm(width, generator=generator) if source.form.order else torch.arange(width)
    groups, order = read(source.groups).long().sort(stable=True)
    if not torch.equal(groups, torch.arange(width) // (source.form.group or width)):
        raise ModelLoadError(f"{_key(source.groups)} does not deal the inputs into groups of the config's size.")
    return order


def quantise(values: Tensor, form: Form) -> QuantisedMatrix:
    """A matrix, rounded to the nearest codes."""
    width, zeros = values.shape[1], None
    group = form.group or width
    grouped = (F.pad(values, (0, -width % group)) if width % group else values).unflatten(1, (-1, group))
    if form.kind == "fp8":
        codes, scales = to_fp8(grouped)
        return QuantisedMatrix("fp8", codes.flatten(1)[:, :width], scales[..., 0], group)
    largest = grouped.abs().amax(-1, keepdim=True).float().clamp(min=2.0**-20)
    if form.kind == "int4":
        scales = (largest / 7).to(form.scale_dtype)
        codes = (grouped / scales.float()).round_().clamp_(-8, 7).add_(8)
        zeros = torch.full_like(scales[..., 0], 8, dtype=torch.uint8) if form.has_zeros else None
    else:
        exponents = (largest / 6).log2().ceil()
        midpoints = torch.tensor(_FP4_MIDPOINTS, device=values.device)
        codes = torch.bucketize(grouped.abs() / exponents.exp2(), midpoints, out_int32=True) + 8 * (grouped < 0)
        scales = (exponents + 127).to(torch.uint8)
    return QuantisedMatrix(form.kind, paired(codes.flatten(1)[:, :width].to(torch.uint8)), scales[..., 0], group, zeros)
