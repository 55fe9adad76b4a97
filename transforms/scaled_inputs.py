"""A mixture that weights its experts' inputs: every expert runs on every token, and those not chosen get zeros."""

import math

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.experts import Expert, Projection, stacked_parameters
from autodeploy.transforms.graph import PERMUTE, RESHAPE, arguments, aten, is_op, shape, val
from autodeploy.transforms.pattern import ANY, Pattern, capture, casts, fits, op, reshapes
from autodeploy.transforms.probe import uniform_value
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite


def _copies() -> Pattern:
    def chosen(others: float) -> Pattern:
        blank = capture("blank", where=lambda node: uniform_value(node) == others)
        return casts(op(aten.scatter.src, blank, capture("axis"), capture("ids"), ANY))

    scores = capture("scores", chosen(0) | casts(op(aten.sigmoid, chosen(-math.inf))))
    copies = op(aten.repeat, capture("x"), [capture("count"), 1])
    return reshapes(op(aten.mul, copies, op(RESHAPE, op(PERMUTE, scores, [1, 0]), [-1, 1])))


def _replace(match: Match) -> Node | None:
    emit, down = match.emit, Projection.of(match["down"])
    expert = down and Expert.of(down)
    rows = {projection.product.rows for projection in expert.inputs.values()} if expert else set()
    found = next(fits(_copies(), next(iter(rows))), None) if len(rows) == 1 else None
    if found is None or expert is None or down is None:
        return None
    x, ids, scores, count = (found.captures[name] for name in ("x", "ids", "scores", "count"))
    (tokens, width), k, (activation, ups) = shape(x), shape(ids)[1], expert.identify()
    products = [projection.product.node for projection in (*ups, down)]
    require(all(is_op(node, aten.bmm) and shape(node)[:2] == (count, tokens) for node in products), "it mixes experts")
    require(not any(is_op(node, RESHAPE, PERMUTE) for node in _between(expert)), "it rearranges its rows")
    require(found.captures["axis"] in (1, -1) and shape(ids)[0] == tokens, "its router does not choose for each token")
    require(is_op(ids.args[0], aten.topk), "its experts are not chosen by a top-k")
    require(not any(projection.bias for projection in (*ups, down)), "experts that are not chosen add their bias")
    require(shape(match.root) == shape(x) and val(scores).dtype == val(x).dtype, "its output is not like its input")

    gains = emit.reshape(emit(aten.gather.default, scores, 1, ids), (tokens, k, 1))
    inputs = emit.reshape(emit(aten.mul.Tensor, emit.reshape(x, (tokens, 1, width)), gains), (tokens * k, width))
    ones = emit(aten.ones_like.default, emit.reshape(gains, (tokens * k, 1)))
    weights = (stacked_parameters(emit, parts, count)[0] for parts in ([[up] for up in ups], [[down]]))
    out = emit(ops.moe, inputs, emit.reshape(ids, (tokens * k, 1)), ones, *weights, str(activation))
    return out if k == 1 else emit(aten.sum.dim_IntList, emit.reshape(out, (tokens, k, width)), [1])


def _between(expert: Expert) -> list[Node]:
    """The nodes that carry values from the first products to the activation, and from there to the last."""
    nodes = [expert.down.product.rows]
    for node, projection in expert.inputs.items():
        while node is not projection.product.node:
            nodes.append(node)
            node = next(iter(arguments(node).values()))
    return nodes


def match_scaled_inputs(gm: GraphModule) -> Report:
    return rewrite(gm, op(aten.sum, capture("down", op(aten.bmm, ...)), [0]), _replace)
