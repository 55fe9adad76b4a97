"""Experts that work on rows sorted by expert. Each row's result is its own, so the sort and its undoing can go."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    RESHAPE,
    SLICE,
    ancestors,
    args_of,
    arguments,
    aten,
    is_op,
    is_pointwise,
    is_static,
    shape,
    source,
    val,
)
from autodeploy.transforms.pattern import Pattern, capture, fits, op
from autodeploy.transforms.probe import evaluate, example_shape, fill_value, uniform_value
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite

_NOT_ROWS = "its sorted rows are not each treated alone"


class Order(NamedTuple):
    ids: Node
    """(tokens, k): the chosen experts, whose flat order the rows are sorted from."""
    sort: Node
    by_token: bool
    """Whether it indexes tokens, and not choices."""


def _indexing() -> Pattern:
    flat = op(RESHAPE, capture("ids", where=lambda x: val(x).ndim == 2 and not val(x).is_floating_point()), [-1])
    sort = capture("sort", op(aten.argsort, flat, ...) | op(operator.getitem, op(aten.sort, flat, ...), 1))
    return op((aten.floor_divide, aten.div.Tensor_mode), sort, capture("k"), ...) | sort


def _order(index: Any) -> Order | None:
    for found in (binding.captures for binding in fits(_indexing(), index)):
        sorting = found["sort"] if is_op(found["sort"], aten.argsort) else source(found["sort"])
        k = shape(found["ids"])[1]
        if found.get("k", k) == k and not val(index).is_floating_point() and not arguments(sorting)["descending"]:
            return Order(found["ids"], found["sort"], "k" in found)
    return None


def _require_sorted_ids(experts: Node, ids: Node) -> None:
    """The groups' sizes must be how often each expert was chosen."""
    counting = ancestors([experts], lambda node: node is not ids and not isinstance(val(node), torch.SymInt))
    blanks = {x: torch.full(example_shape(x), fill_value(x) or 0) for x in counting if fill_value(x) is not None}
    (tokens, k), router = example_shape(ids), source(ids)
    require(is_op(router, aten.topk), "its experts are not chosen by a top-k")
    generator, count = torch.Generator().manual_seed(0), example_shape(source(router))[-1]
    draws = [torch.rand(tokens, count, generator=generator).topk(k).indices for _ in range(8)]
    for drawn in (*draws, torch.arange(k).repeat(tokens, 1), torch.arange(count - k, count).repeat(tokens, 1)):
        same = torch.equal(evaluate(experts, blanks | {ids: drawn}).flatten(), drawn.flatten().sort().values)
        require(same, "its groups of rows are not those of each expert")


def _unsorted(match: Match, node: Node, order: Order, known: dict[Node, Node]) -> Node:
    """The sorted rows `node` as (tokens, k, ...). Where a token's k rows are the same, that axis has size 1."""
    if node in known or is_static(node):
        require(node in known or val(node).ndim < 2, _NOT_ROWS)
        return known.get(node, node)
    emit, args, (tokens, k) = match.emit, arguments(node), shape(order.ids)
    require(shape(node)[:1] == (tokens * k,), _NOT_ROWS)

    def inner(x: Node) -> Node:
        return _unsorted(match, x, order, known)

    if is_op(node, aten.index, aten.index_select):
        index, *others = args.get("indices") or [args["index"], *[None] * args["dim"]]
        own = _order(index)
        require(own and own.sort is order.sort and not others, _NOT_ROWS)
        rows = (tokens, 1 if own and own.by_token else k)
        require(shape(source(node))[0] == rows[0] * rows[1], _NOT_ROWS)
        new = emit.reshape(source(node), (*rows, *shape(node)[1:]))
    elif is_op(node, ops.expert_linear):
        _require_sorted_ids(args["experts"], order.ids)
        x = inner(args["x"])
        x = emit.reshape(x, (tokens, shape(x)[-1])) if shape(x)[1] == 1 else x
        new = emit(ops.expert_linear, x, order.ids, args["weight"], args["bias"])
    elif is_op(node, RESHAPE) or (is_op(node, aten.select) and shape(source(node))[args["dim"]] == 1):
        require(shape(source(node))[0] == tokens * k, _NOT_ROWS)
        new = emit.reshape(x := inner(source(node)), (*shape(x)[:2], *shape(node)[1:]))
    elif is_op(node, SLICE) and args["dim"] > 0:
        new = emit(SLICE, inner(source(node)), -1, *args_of(node)[2:])
        require(args["dim"] == val(node).ndim - 1, _NOT_ROWS)
    else:
        ranks = {val(x).ndim for x in node.all_input_nodes if not is_static(x)}
        require((is_pointwise(node) or is_op(node, ops.activate)) and ranks == {val(node).ndim} != {1}, _NOT_ROWS)
        new = emit(node.target, *map_arg(node.args, inner), **map_arg(node.kwargs, inner))
    known[node] = new
    return new


def _put_back(match: Match) -> Node | None:
    order, root, emit = _order(match["index"]), match.root, match.emit
    if order is None or not any(
        is_op(x, ops.expert_linear) for x in ancestors([match["rows"]], lambda x: x > order.sort)
    ):
        return None
    tokens, k = shape(order.ids)
    require(is_op(root, aten.index_add) or not order.by_token, "it keeps only one of each token's results")
    require(shape(root)[0] == tokens * (1 if order.by_token else k), _NOT_ROWS)
    rows = emit.expand(_unsorted(match, match["rows"], order, {}), (tokens, k, *shape(root)[1:]))
    return emit(aten.sum.dim_IntList, rows, [1]) if order.by_token else emit.reshape(rows, shape(root))


def unsort_rows(gm: GraphModule) -> Report:
    zeros = capture("zeros", where=lambda node: uniform_value(node) == 0)
    return rewrite(gm, op((aten.index_add, aten.index_copy), zeros, 0, capture("index"), capture("rows")), _put_back)
