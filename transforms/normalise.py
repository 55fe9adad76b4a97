"""One spelling for each thing, so that a pattern is written once.

Afterwards: no in-place ops on intermediates; every view of the same elements is `reshape` or `permute`; splits are
`slice`s with non-negative bounds; a tensor filled slice by slice is a `cat`; conversions are `to.dtype`; products with
a weight are `linear`; nothing is computed twice; and permutes sit as late as they can, where they cancel.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy.transforms.assembly import join_writes
from autodeploy.transforms.functionalise import functionalise
from autodeploy.transforms.graph import (
    CAST,
    LINEAR,
    PERMUTE,
    RESHAPE,
    SLICE,
    Builder,
    args_of,
    arguments,
    aten,
    attribute,
    is_op,
    is_static,
    is_tensor,
    is_view,
    literal_shape,
    may_change,
    shape,
    source,
    substitute,
    val,
    writes,
)
from autodeploy.transforms.layout import lift_permute, sink_permute
from autodeploy.transforms.probe import uniform_value
from autodeploy.transforms.unwrap import drop_assertions, inline_grad_regions

_STRIDE_SENSITIVE = (aten.view_as_complex, aten.view.dtype, aten.as_strided)
_SYNONYMS = {
    aten.multiply: aten.mul,
    aten.divide: aten.div,
    aten.true_divide: aten.div,
    aten.subtract: aten.sub,
    aten.negative: aten.neg,
    aten.clip: aten.clamp,
    aten.absolute: aten.abs,
    aten.linalg_matmul: aten.matmul,
}
_END = 2**63 - 1


def normalise_graph(gm: GraphModule) -> None:
    inline_grad_regions(gm)
    drop_assertions(gm)
    functionalise(gm.graph)
    gm.graph.eliminate_dead_code()
    simplify(gm)


def simplify(gm: GraphModule) -> None:
    """Respell each node, in order, and merge equal ones. A rule's new nodes are visited next."""
    pure = not any(map(writes, gm.graph.nodes))
    seen: dict[Any, Node] = {}
    pending = list(reversed(gm.graph.nodes))
    while pending:
        node = pending.pop()
        if node._erased or node.op not in ("call_function", "get_attr"):
            continue
        emit = Builder(node)
        rule = _RULES.get(getattr(node.target, "overloadpacket", node.target))
        new = rule(node, emit) if rule and is_tensor(node) else None
        if writes(node):
            seen.clear()  # the same call may now give another value
        elif pure and new is None and is_tensor(node):
            new = _drop_copy(node) or join_writes(node, emit) or sink_permute(node, emit) or lift_permute(node, emit)
            new = new or _merge(gm, node, seen)
        elif new is None and is_tensor(node) and not may_change(node):
            new = _merge(gm, node, seen)
        elif isinstance(val(node), torch.SymInt):
            new = _earliest(node, val(node).node.expr, seen)
        if new is not None and new is not node:
            substitute(node, new)
            pending += reversed(emit.made)
    gm.graph.eliminate_dead_code()


def _merge(gm: GraphModule, node: Node, seen: dict[Any, Node]) -> Node | None:
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return None
    # repr tells 1 from 1.0 and True, which hash alike
    key = id(attribute(gm, node)) if node.op == "get_attr" else (node.target, repr(node.args), repr(node.kwargs))
    return _earliest(node, key, seen)


def _earliest(node: Node, key: Any, seen: dict[Any, Node]) -> Node:
    if key not in seen or seen[key]._erased or seen[key] > node:
        seen[key] = node
    return seen[key]


def _layout_matters(node: Node) -> bool:
    return any(
        user.op == "output" or is_op(user, *_STRIDE_SENSITIVE) or (is_view(user) and _layout_matters(user))
        for user in node.users
    )


def _drop_copy(node: Node) -> Node | None:
    copies = is_op(node, aten.clone, aten.contiguous, aten.lift_fresh_copy)
    if is_op(node, aten.mul.Tensor, aten.div.Tensor):
        x, factor = args_of(node)
        copies = 1 in (factor, uniform_value(factor)) and is_tensor(x) and val(node).dtype == val(x).dtype
        copies = copies and shape(node) == shape(x)
    return source(node) if copies and not _layout_matters(node) else None


def _identity(node: Node, emit: Builder) -> Node:
    return source(node)


def _synonym(node: Node, emit: Builder) -> Node:
    target: Any = node.target
    usual = getattr(_SYNONYMS[target.overloadpacket], target._overloadname)
    return emit.with_value(val(node), usual, *node.args, **node.kwargs)


def _dropout(node: Node, emit: Builder) -> Node | None:
    return None if arguments(node)["train"] and arguments(node)["p"] else source(node)


def _cast(node: Node, emit: Builder) -> Node | None:
    x = source(node)
    if val(x).device != val(node).device or arguments(node).get("copy"):
        return None
    if val(x).dtype == val(node).dtype:
        return None if is_op(node, aten._to_copy) else x
    if node.target is CAST and len(node.args) == 2:
        return None
    return emit.with_value(val(node), CAST, x, val(node).dtype)


def _reshape(node: Node, emit: Builder) -> Node | None:
    x = source(node)
    if val(x).dtype != val(node).dtype:
        return None
    sizes = literal_shape(shape(node))
    while is_op(x, RESHAPE) and (sizes or node.target is RESHAPE):
        x = source(x)
    if shape(x) == shape(node):
        return x
    if sizes is None:
        if not is_op(node, aten.view, aten._unsafe_view, RESHAPE):
            return emit.reshape(x, shape(node)) if 0 not in shape(node) else None
        sizes = arguments(node).get("size") or arguments(node)["shape"]
    if node.target is RESHAPE and node.args == (x, sizes):
        return None
    return emit.with_value(val(node), RESHAPE, x, sizes)


def _expand(node: Node, emit: Builder) -> Node | None:
    x = source(node)
    if shape(x) == shape(node):
        return x
    if val(x).ndim != val(node).ndim or node.target is not aten.expand.default:
        return emit.expand(x, shape(node))
    sizes = [-1 if old == new else size for old, new, size in zip(shape(x), shape(node), args_of(node)[1], strict=True)]
    return None if sizes == node.args[1] else emit.with_value(val(node), node.target, x, sizes)


def _permute(node: Node, emit: Builder) -> Node | None:
    x, rank = source(node), val(node).ndim
    order = list(range(rank))
    if is_op(node, PERMUTE):
        order = [axis % rank for axis in arguments(node)["dims"]]
    elif is_op(node, aten.numpy_T):
        order.reverse()
    elif rank > 1:
        first, second = args_of(node)[1:] or (-2, -1)
        order[first], order[second] = order[second], order[first]
    if is_op(x, PERMUTE):
        x, order = source(x), [x.args[1][axis] for axis in order]
    if order == sorted(order):
        return x
    return None if node.target is PERMUTE and node.args == (x, order) else emit.with_value(val(node), PERMUTE, x, order)


def _slice(node: Node, emit: Builder) -> Node | None:
    x, axis, start, end, step = arguments(node).values()
    if any(isinstance(bound, Node) for bound in (start, end, step)):
        return x if shape(x) == shape(node) else None
    axis %= val(x).ndim
    if isinstance(size := shape(x)[axis], int):
        start, end, step = slice(start, end, step).indices(size)
    if not start and step == 1 and end in (None, _END, size):
        return x
    args = (x, axis, start, end, step)
    return None if node.args == args else emit.with_value(val(node), SLICE, *args)


def _split_piece(node: Node, emit: Builder) -> Node | None:
    split, index = source(node), args_of(node)[1]
    if is_op(split, aten.tensor_split) and shape(node) == shape(source(split)):
        return source(split)
    if not is_op(split, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind):
        return None
    axis = arguments(split)["dim"] % val(source(split)).ndim
    if is_op(split, aten.unbind):
        return emit.with_value(val(node), aten.select.int, source(split), axis, index)
    sizes = [piece.shape[axis] for piece in val(split)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    bounds = [0, *itertools.accumulate(sizes)]
    return emit.with_value(val(node), SLICE, source(split), axis, bounds[index], bounds[index + 1], 1)


def _cat(node: Node, emit: Builder) -> Node | None:
    pieces, axis = arguments(node).values()
    axis %= val(node).ndim
    pieces = [piece for piece in pieces if 0 not in shape(piece)] or pieces
    if any(val(piece).dtype != val(node).dtype for piece in pieces) and len(pieces) < len(source(node)):
        return None
    if node.target is aten.cat.default and node.args == (pieces, axis):
        return pieces[0] if len(pieces) == 1 and not any(map(writes, node.graph.nodes)) else None
    return emit.with_value(val(node), aten.cat.default, pieces, axis)


def _hstack(node: Node, emit: Builder) -> Node | None:
    pieces = source(node)
    return emit(aten.cat.default, pieces, 1) if all(val(piece).ndim > 1 for piece in pieces) else None


def _product(node: Node, emit: Builder) -> Node | None:
    *bias, x, weight = args_of(node)
    if node.kwargs or is_static(x) or not is_static(weight) or val(weight).ndim != 2:
        return None
    if bias and not (is_static(bias[0]) and shape(bias[0]) == shape(weight)[1:]):
        return None
    return emit.with_value(val(node), LINEAR, x, emit.permute(weight, (1, 0)), *bias)


def _batched_product(node: Node, emit: Builder) -> Node:
    addend, a, b, beta, alpha = arguments(node).values()
    product = emit(aten.bmm.default, emit(aten.mul.Tensor, a, alpha), b)
    return emit(aten.add.Tensor, product, emit(aten.mul.Tensor, addend, beta)) if beta else product


def _linear(node: Node, emit: Builder) -> Node | None:
    """A product does not care how its rows are arranged, so a reshape of them moves after it."""
    x, sizes = source(node), literal_shape(shape(node))
    if not is_op(x, RESHAPE) or shape(source(x))[-1:] != shape(x)[-1:] or sizes is None:
        return None
    return emit.with_value(val(node), RESHAPE, emit(LINEAR, source(x), *node.args[1:], **node.kwargs), sizes)


_RULES: dict[Any, Callable[[Node, Builder], Node | None]] = {
    **dict.fromkeys(_SYNONYMS, _synonym),
    **dict.fromkeys([aten.alias, aten.detach], _identity),
    **dict.fromkeys([aten.to, aten._to_copy, aten.type_as], _cast),
    **dict.fromkeys([aten.view, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as], _reshape),
    **dict.fromkeys([aten.flatten, aten.unflatten, aten.unsqueeze, aten.squeeze], _reshape),
    **dict.fromkeys([aten.permute, aten.transpose, aten.swapaxes, aten.t, aten.mT, aten.numpy_T], _permute),
    **dict.fromkeys([aten.cat, aten.concat, aten.concatenate], _cat),
    **dict.fromkeys([aten.matmul, aten.mm, aten.addmm], _product),
    **dict.fromkeys([aten.expand, aten.expand_as, aten.broadcast_to], _expand),
    aten.baddbmm: _batched_product,
    aten.dropout: _dropout,
    aten.hstack: _hstack,
    aten.slice: _slice,
    aten.linear: _linear,
    operator.getitem: _split_piece,
}
