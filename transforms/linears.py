"""Fusions around matrix products."""

import operator

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    SLICE,
    Builder,
    arguments,
    aten,
    calls,
    is_op,
    is_static,
    is_tensor,
    parameters,
    shape,
    source,
    substitute,
    val,
)
from autodeploy.transforms.pattern import capture, op, reshapes
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import Match, code_line, record_match, rewrite

_PRODUCTS = (LINEAR, ops.fused_linear)
_ALIGNMENT = 8  # a slice of the merged result must start on a 16-byte boundary, or its readers lose vector loads


def _has_fixed_weights(product: Node) -> bool:
    args = arguments(product)
    plain_bias = args["bias"] is None or (is_static(args["bias"]) and shape(args["bias"]) == shape(product)[-1:])
    return is_static(args["weight"]) and val(args["weight"]).ndim == 2 and plain_bias and not is_static(product)


@graph_pass
def fuse_sibling_linears(gm: GraphModule) -> Report:
    """Merge products of the same input, such as Q, K and V, into one product and slices of its result."""
    families: dict[Node, list[Node]] = {}
    for node in calls(gm, LINEAR):
        activated = any(is_op(user, ops.activate) for user in node.users)  # better kept apart, for its epilogue
        if _has_fixed_weights(node) and shape(node)[-1] % _ALIGNMENT == 0 and not activated:
            families.setdefault(source(node), []).append(node)
    return Report(matches=[_merge(siblings) for siblings in families.values() if len(siblings) > 1])


def _merge(siblings: list[Node]) -> Site:
    emit, before = Builder(siblings[0]), list(map(code_line, siblings))
    weights, biases = ([arguments(node)[name] for node in siblings] for name in ("weight", "bias"))
    for tensor in (*weights, *biases):
        emit.hoist(tensor)
    bias = None
    if any(biases):
        filled = [b or emit(aten.new_zeros.default, w, shape(w)[:1]) for w, b in zip(weights, biases, strict=True)]
        bias = emit(aten.cat.default, filled)
    merged = emit(LINEAR, source(siblings[0]), emit(aten.cat.default, weights), bias)
    pieces, start = [], 0
    for node in siblings:
        pieces.append(emit(SLICE, merged, -1, start, start := start + shape(node)[-1]))
    for node, piece in zip(siblings, pieces, strict=True):
        substitute(node, piece)
    return record_match(merged, before, emit.made)


def _fused_arguments(product: Node) -> dict[str, object]:
    """A plain product's arguments are the first of a fused one's."""
    defaults = parameters(ops.fused_linear)
    return defaults | dict(zip(defaults, arguments(product).values(), strict=False))


def _emit_fused(match: Match, **changes: object) -> Node:
    fused = match.emit(ops.fused_linear, *(_fused_arguments(match["product"]) | changes).values())
    return match.emit.reshape(fused, shape(match.root))


def _fusable(product: Node) -> bool:
    return is_op(product, ops.fused_linear) or (is_op(product, LINEAR) and _has_fixed_weights(product))


@graph_pass
def fuse_linear_activation(gm: GraphModule) -> Report:
    """Apply an activation as part of the product that feeds it."""
    product = capture("product", op(LINEAR, ...), where=_fusable)
    pattern = op(ops.activate, product, capture("activation"))
    return rewrite(gm, pattern, lambda match: _emit_fused(match, activation=match["activation"]))


def _is_plain_sum(match: Match) -> bool:
    """No broadcasting and no change of dtype."""
    kinds = {(shape(node), val(node).dtype) for node in (match.root, *match.root.all_input_nodes)}
    return len(kinds) == 1


@graph_pass
def fuse_residual(gm: GraphModule) -> Report:
    """Add a residual as part of the product, or the mixture of experts, that it is added to."""

    def replace(match: Match) -> Node | None:
        product, emit = match["product"], match.emit
        if not _is_plain_sum(match) or arguments(product).get("residual") or len(product.users) > 1:
            return None
        if match["residual"] in (product, *match.nodes):
            return None
        residual = emit.reshape(match["residual"], shape(product))
        if is_op(product, ops.moe):
            return emit.reshape(emit.amend(product, residual=residual), shape(match.root))
        return _emit_fused(match, residual=residual)

    product = capture("product", op((*_PRODUCTS, ops.moe), ...), where=lambda x: is_op(x, ops.moe) or _fusable(x))
    return rewrite(gm, op(aten.add, reshapes(product), capture("residual", where=is_tensor)), replace)


@graph_pass
def fuse_residual_norm(gm: GraphModule) -> Report:
    """Compute a residual sum and its norm together."""
    report = Report()
    for norm in calls(gm, ops.rms_norm):
        total = source(norm)
        operands = total.all_input_nodes
        if not is_op(total, aten.add.Tensor) or total.kwargs or len(operands) != 2 or not all(map(is_tensor, operands)):
            continue
        weight = arguments(norm)["weight"]
        if any((shape(x), val(x).dtype) != (shape(total), val(total).dtype) for x in operands) or not is_static(weight):
            continue
        emit, before = Builder(total), [code_line(total), code_line(norm)]
        emit.hoist(weight)
        fused = emit(ops.add_rms_norm, *operands, *norm.args[1:])
        normed, summed = (emit(operator.getitem, fused, index) for index in (0, 1))
        total.replace_all_uses_with(summed)
        substitute(norm, normed)
        report.matches.append(record_match(fused, before, emit.made))
    return report


@graph_pass
def fuse_norm_linear(gm: GraphModule) -> Report:
    """Normalise as part of the one product that reads the norm."""

    def replace(match: Match) -> Node | None:
        if len(match["norm"].users) > 1 or arguments(match.root).get("norm_eps") is not None:
            return None
        return _emit_fused(match, x=match["x"], norm_weight=match["weight"], norm_eps=match["eps"])

    norm = capture("norm", op(ops.rms_norm, capture("x"), capture("weight"), capture("eps"), ...))
    return rewrite(gm, capture("product", op(_PRODUCTS, norm, ...), where=_fusable), replace)
