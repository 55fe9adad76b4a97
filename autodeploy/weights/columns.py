"""Picks a rank's columns of a quantised matrix, also where the columns of a group are scattered, as in act-order."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.quantised import QuantisedMatrix
from autodeploy.weights.layouts import Read, column_order, nibbles, paired
from autodeploy.weights.recipes import Packed, Quantised, Rows


class Scattered(NamedTuple):
    order: Tensor
    """The input that each column multiplies."""
    places: Tensor
    """Where each column is among the source's, once those are sorted by group. -1 is padding."""
    groups: Tensor
    """The source's group that each group is part of."""


def scattered(packed: Packed, rows: Rows, read: Read) -> Scattered:
    """A rank has any number of each group's columns. They are padded to fill smaller groups."""
    source = rows.source
    assert isinstance(source, Quantised) and source.form.group and packed.form.group
    inputs, size = column_order(source, read) - rows.column, packed.form.group
    (own,) = ((inputs >= 0) & (inputs < packed.shape[-1])).nonzero(as_tuple=True)
    groups = own // source.form.group
    padding = -groups.bincount() % size
    places = torch.full((packed.num_columns,), -1)
    places[torch.arange(len(own)) + (padding.cumsum(0) - padding)[groups]] = own
    return Scattered(inputs[places].where(places >= 0, 0), places, places[::size].clamp(min=0) // source.form.group)


def cut_scattered(matrix: QuantisedMatrix, columns: Scattered, group: int) -> QuantisedMatrix:
    """Padding has its group's zero point for a code, so it adds nothing."""
    if group == matrix.group and torch.equal(columns.places, torch.arange(matrix.shape[-1])):
        return matrix
    order, places, groups = (x.to(matrix.codes.device) for x in columns)
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    codes = nibbles(matrix.codes)[:, places].where(
        places >= 0, 8 if zeros is None else zeros.repeat_interleave(group, 1)
    )
    return QuantisedMatrix(matrix.kind, paired(codes), matrix.scales[:, groups], group, zeros, order)


def cut_run(matrix: QuantisedMatrix, start: int, width: int, group: int) -> QuantisedMatrix:
    """`width` columns from `start`, in groups of `group`, none of which may span two of the matrix's."""
    if (width, group) == (matrix.shape[-1], matrix.group):
        return matrix
    per_byte = 1 if matrix.kind == "fp8" else 2
    old = torch.arange(start, start + width, group, device=matrix.codes.device) // matrix.group
    return dataclasses.replace(
        matrix,
        codes=matrix.codes[:, start // per_byte : (start + width) // per_byte],
        scales=matrix.scales[:, old],
        zeros=None if matrix.zeros is None else matrix.zeros[:, old],
        group=group,
    )
