"""For each kind of op: to compute only some indices along one axis of its result, what must it read?

An op with no rule is computed whole, and so is one with a tensor argument that its rule does not name.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    LINEAR,
    PERMUTE,
    RESHAPE,
    SLICE,
    arguments,
    aten,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    shape,
    source,
    val,
)
from autodeploy.transforms.probe import number
from autodeploy.transforms.rewrite import Miss, require

Indices = Callable[[np.ndarray], np.ndarray]
_NO_RULE = "has no rule for being split"
_ACROSS = "reads across the axis that would be split"
_TWO_WAYS = "reads one tensor in two ways"
_ALONG_DIM = (aten.slice, aten.cat, aten.softmax, aten._softmax, aten.flip, aten.repeat_interleave.self_int)
_REDUCING = (aten.sum, aten.mean, aten.amax, aten.var, aten.linalg_vector_norm, aten.select)


def _same(indices: np.ndarray) -> np.ndarray:
    return indices


class Read(NamedTuple):
    axis: int
    indices: Indices = _same
    """From the result's indices to the input's."""


class Rule(NamedTuple):
    reads: dict[Node, Read]
    """Other inputs are read whole."""
    widen: Indices = _same
    """From the indices wanted to the fewest that can be computed."""
    across_ranks: bool = False
    """Whether it is a norm over the split axis, which needs the other ranks' sums."""


def extent(node: Node, axis: int) -> int:
    """How many indices an axis can be split into. One of `tokens * n` elements has n, which recur for each token."""
    size = shape(node)[axis]
    return size if isinstance(size, int) else int(size.as_coeff_Mul()[0])


def is_product(node: Node) -> bool:
    """Whether `node` multiplies activations by a weight of (..., outputs, inputs), and adds a plain bias at most."""
    if not is_op(node, LINEAR, ops.expert_linear) or is_static(node):
        return False
    weight, bias = arguments(node)["weight"], arguments(node)["bias"]
    plain_bias = bias is None or (is_static(bias) and shape(bias) == shape(weight)[:-1])
    return is_static(weight) and val(weight).ndim == (2 if node.target is LINEAR else 3) and plain_bias


def reads(node: Node, **by_name: Read | None) -> dict[Node, Read]:
    """By input, from by argument. None is an argument that is read whole; so is an axis of size 1."""
    found: dict[Node, Read | None] = {}
    for name, value in arguments(node).items():
        values = value if isinstance(value, list | tuple) else [value]
        may_be_per_head = str(node.target).startswith("autodeploy.") and values is value
        if name not in by_name:
            require(not may_be_per_head and not any(map(is_tensor, values)), f"{_NO_RULE} with `{name}`")
        for x in filter(is_tensor, values):
            require(found.setdefault(x, by_name[name]) == by_name[name], _TWO_WAYS)
    return {x: read for x, read in found.items() if read is not None and shape(x)[read.axis] != 1}


def rule_for(node: Node, axis: int) -> Rule:
    """Raises `Miss`, with words that follow the op's name."""
    require(is_tensor(node) and hasattr(node.target, "_schema"), _NO_RULE)
    if not isinstance(shape(node)[axis], int):
        rowwise = is_pointwise(node) or is_op(node, RESHAPE, ops.rms_norm, aten.layer_norm, *_REDUCING)
        require(rowwise and extent(node, axis) > 1, _ACROSS)
    args, rank = arguments(node), val(node).ndim
    last, first = axis == rank - 1, next(iter(args))

    def passing(to: int = axis, **others: Read | None) -> Rule:
        return Rule(reads(node, **{first: Read(to)}, **others))

    if is_op(node, ops.attention):
        require(axis == 2, _ACROSS)
        require(shape(args["v"])[2] == shape(args["k"])[2], _NO_RULE)
        shared, widen = _grouped_heads(node)
        return Rule(reads(node, q=Read(2), k=shared, v=shared, sinks=Read(0), slopes=Read(0), indices=None), widen)
    if is_op(node, ops.recurrence):  # by heads, or by values: each has its own row of a head's state
        require(axis >= 2, _ACROSS)
        shared, widen = _grouped_heads(node) if axis == 2 else (None, _same)
        own = dict.fromkeys(("v", "decay", "strength"), Read(axis))
        return Rule(reads(node, q=shared, k=shared, **own, rates=Read(axis - 2)), widen)
    if is_op(node, ops.causal_conv):
        require(last, _ACROSS)
        return passing(weight=Read(0), bias=Read(0))
    if is_product(node):
        if not last:
            require(node.target is LINEAR, _NO_RULE)
            return passing(weight=None, bias=None)
        rows = Read(val(args["weight"]).ndim - 2)
        return Rule(reads(node, **{first: None}, experts=None, weight=rows, bias=rows))
    if is_op(node, ops.activate):
        halves = Read(axis, gate_and_up(shape(node)[axis], args["activation"])) if last else Read(axis)
        return Rule(reads(node, x=halves))
    if is_op(node, ops.rms_norm):
        return passing(weight=Read(0) if last else None)._replace(across_ranks=last)
    if is_op(node, aten.layer_norm):
        require(axis < rank - len(args["normalized_shape"]), _ACROSS)
        return passing(weight=None, bias=None)
    if is_op(node, ops.rope):
        require(not last, _ACROSS)
        reads(node, x=None, cos=None, sin=None)
        return _broadcasting(node, axis)
    if is_op(node, aten.bmm, aten.matmul):
        require(min(val(x).ndim for x in node.all_input_nodes) >= 2, _ACROSS)
        if axis < rank - 2:
            return _broadcasting(node, axis)
        split, whole = reversed(args) if last else args
        return Rule(reads(node, **{split: Read(axis - rank + val(args[split]).ndim), whole: None}))
    if is_pointwise(node) or is_op(node, aten.expand, aten.clone, aten.contiguous, aten.softplus):
        return _broadcasting(node, axis)
    if is_op(node, RESHAPE):
        return _reshape(node, axis)
    if is_op(node, PERMUTE):
        return passing(args["dims"][axis])
    if (start := start_of_run(node, axis)) is not None:
        return Rule({source(node): Read(axis, lambda indices: start + indices)})
    if is_op(node, aten.cat) and args["dim"] % rank == axis:
        return _join(args["tensors"], axis)
    if is_op(node, *_ALONG_DIM):
        require(axis not in _axes(args.get("dim", args.get("dims")), rank), _ACROSS)
        return passing()
    if is_op(node, aten.index) and [val(x).ndim for x in args["indices"] if x] == [1]:
        require(args["indices"][-1] is not None and axis != len(args["indices"]) - 1, _ACROSS)
        return passing(indices=None)
    if is_op(node, aten.stack):
        require(axis != args["dim"] % rank, _ACROSS)
        return passing(axis - (args["dim"] % rank < axis))
    if is_op(node, *_REDUCING):
        input_rank = val(source(node)).ndim
        reduced = _axes(args.get("dim"), input_rank)
        kept = [dim for dim in range(input_rank) if dim not in reduced or input_rank == rank]
        require(kept[axis] not in reduced, _ACROSS)
        return passing(kept[axis])
    if is_op(node, aten.pad, aten.constant_pad_nd):
        require(axis < rank - len(args["pad"]) // 2, _ACROSS)
        return passing()
    if is_op(node, aten.view_as_complex, aten.view_as_real):
        require(not last, _ACROSS)
        return passing()
    raise Miss(_NO_RULE)


def start_of_run(node: Node, axis: int) -> int | None:
    """Where `node` starts in its input, if it only picks consecutive indices along `axis`."""
    if is_op(node, SLICE):
        _, dim, start, _, step = arguments(node).values()
        return start if dim == axis and step == 1 and isinstance(start, int) else None
    if is_op(node, aten.index) and isinstance(size := shape(source(node))[axis], int):
        *skipped, chosen = arguments(node)["indices"]
        if skipped == [None] * axis and chosen and shape(chosen) == (1,) and val(chosen).dtype == torch.int64:
            return None if (index := number(chosen)) is None else int(index) % size
    return None


def gate_and_up(width: int, activation: str) -> Indices:
    """From an activation's outputs, of which there are `width`, to its inputs."""
    gated = ops.Activation.parse(activation).gated
    return (lambda indices: np.concatenate((indices, indices + width))) if gated else _same


def _axes(dims: Any, rank: int) -> list[int]:
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def _broadcasting(node: Node, axis: int) -> Rule:
    own = {x: axis - val(node).ndim + val(x).ndim for x in node.all_input_nodes if is_tensor(x)}
    return Rule({x: Read(dim) for x, dim in own.items() if dim >= 0 and shape(x)[dim] != 1})


def runs(blocks: np.ndarray, size: int) -> np.ndarray:
    """The indices within `blocks` of `size`."""
    return (blocks[:, None] * size + np.arange(size)).ravel()


def _grouped_heads(node: Node) -> tuple[Read | None, Indices]:
    """How to read the heads that consecutive ones of the result share. A rank's must all be shared equally."""
    group = shape(node)[2] // shape(arguments(node)["k"])[2]

    def widen(indices: np.ndarray) -> np.ndarray:
        shared, counts = np.unique(indices // group, return_counts=True)
        return indices if len(set(counts)) == 1 else runs(shared, group)

    return Read(2) if group == 1 else Read(2, lambda indices: np.unique(indices // group)), widen


def _join(pieces: list[Node], axis: int) -> Rule:
    def within(start: int, end: int) -> Read:
        return Read(axis, lambda indices: indices[(start <= indices) & (indices < end)] - start)

    require(len(set(pieces)) == len(pieces), _TWO_WAYS)
    bounds = itertools.pairwise(itertools.accumulate((shape(piece)[axis] for piece in pieces), initial=0))
    return Rule({piece: within(*own) for piece, own in zip(pieces, bounds, strict=True)})


def _reshape(node: Node, axis: int) -> Rule:
    """The result's axis lies within an input axis, `outer` times over, or it starts with one and spans more."""

    def before(value: Node, dim: int) -> Any:
        return sympy.sympify(math.prod(shape(value)[: dim + 1])) / extent(value, dim)

    x, size = source(node), extent(node, axis)
    require(isinstance(arguments(node)["shape"][axis], int), _ACROSS)
    for dim in reversed(range(val(x).ndim)):
        own, outer = extent(x, dim), before(node, axis) / before(x, dim)
        if outer.is_Integer and own > outer and own % int(outer) == 0:
            break
    else:
        raise Miss(_ACROSS)
    span = own // int(outer)
    count = math.gcd(size, span)  # of the blocks that both sides can be cut into
    require(count > 1, _ACROSS)

    def blocks(indices: np.ndarray) -> np.ndarray:
        return np.unique(indices // (size // count))

    def inputs(indices: np.ndarray) -> np.ndarray:
        return (np.arange(0, own, span)[:, None] + runs(blocks(indices), span // count)).ravel()

    return Rule({x: Read(dim, inputs)}, lambda indices: runs(blocks(indices), size // count))
