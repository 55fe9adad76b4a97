"""Recognises attention: an attention interface, `scaled_dot_product_attention`, or two products around a softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.contraction import PRODUCTS, Contraction, arrange
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.encoders import encoder_inputs, settle_attention
from autodeploy.transforms.graph import (
    PERMUTE,
    RESHAPE,
    arguments,
    aten,
    is_op,
    is_static,
    parameters,
    shape,
    source,
    val,
)
from autodeploy.transforms.heads import SWAP, batch_and_heads, share_repeated_heads, with_four_axes
from autodeploy.transforms.masks import Causality, Term, emit_mask, zero_blind_queries
from autodeploy.transforms.normalise import simplify
from autodeploy.transforms.pattern import ANY, Pattern, capture, is_float_cast, one_of, op, through
from autodeploy.transforms.relative import bias_by_distance
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, Miss, require, rewrite
from autodeploy.transforms.scores import Scores, path_to_product, scaling
from autodeploy.transforms.selection import selection_for
from autodeploy.transforms.slopes import slopes_of

_MOVES = (PERMUTE, RESHAPE, aten.expand, aten.repeat, aten.repeat_interleave.self_int)
_UNFIT = "its products do not pair queries with keys and weights with values"


def _from_interface(match: Match, causality: Causality) -> Node:
    *operands, scale, window, softcap, sinks, chunk, indices, bias = arguments(match.root).values()
    q, k, v = (match.emit.permute(x, SWAP) for x in operands)
    indices = indices and selection_for(match, indices, causality)
    bias = bias and bias_by_distance(match, bias, q, causality)
    return match.emit(ops.attention, q, k, v, scale, True, window, softcap, sinks, None, chunk, None, indices, bias)


def _bare(match: Match, x: Node) -> tuple[Node, float]:
    """A query or key without its constant factors and widening casts, which the op applies itself; and the factor."""
    widens = is_float_cast(x) and val(source(x)).dtype == val(match.root).dtype
    if scaled := (source(x), 1.0) if widens else scaling(x):
        match.look_through([x])
        inner, factor = _bare(match, scaled[0])
        return inner, factor * scaled[1]
    if is_op(x, *_MOVES):
        inner, factor = _bare(match, source(x))
        if inner is not source(x):
            match.look_through([x])
            return match.emit(x.target, inner, *x.args[1:], **x.kwargs), factor
    return x, 1.0


def _emit_attention(
    match: Match,
    causality: Causality,
    operands: list[Node],
    scores: Scores,
    folded: tuple[Any, Any],
    axes: tuple[int, int] = (-2, -1),
) -> Node:
    """`operands` are (*folded, tokens, size), and `axes` are where the model's scores have queries and keys."""
    emit = match.emit

    def fold(x: Node, stage: Node) -> Node:
        rank = val(stage).ndim
        order = [axis for axis in range(rank) if axis - rank not in axes] + [axis + rank for axis in axes]
        x, lead = emit.permute(emit.with_rank(x, rank), order), tuple(shape(stage)[axis] for axis in order[:-2])
        if set(shape(x)[:-2]) <= {1}:
            return emit.reshape(x, (1, 1, *shape(x)[-2:]))
        return x if lead == folded else with_four_axes(emit, x, lead, folded)

    dtype = functools.reduce(torch.promote_types, (val(x).dtype for x in operands))
    q, k, v = (emit.permute(emit.cast(x, dtype), SWAP) for x in operands)
    for target, gain, stage in scores.gains:
        q = emit.cast(emit(target, q, emit.permute(fold(gain, stage), SWAP)), dtype)
    options = causality.options([term for term, _ in scores.terms], axes, q, k)
    for ramp, stage in scores.terms if options is None else ():
        others = causality.options([term for term, _ in scores.terms if term is not ramp], axes, q, k)
        if others and others["causal"] and (slopes := slopes_of(emit, ramp, stage, axes, q)):
            options = others | {"slopes": slopes}
            break
    if options is None:
        terms = [term._replace(tensor=term.tensor and fold(term.tensor, stage)) for term, stage in scores.terms]
        mask, q = emit_mask(emit, terms, q)
        options = {"causal": False, "mask": mask}
    options = parameters(ops.attention) | options | {"scale": float(scores.scale), "softcap": scores.softcap}
    return emit(ops.attention, q, k, v, *list(options.values())[3:])


def _restore(match: Match, out: Node, lead: tuple[Any, ...]) -> Node:
    """The op's result as (*lead, queries, size), in the model's dtype."""
    out = match.emit.permute(match.emit.cast(out, val(match.root).dtype), SWAP)
    return match.emit.reshape(out, (*lead, *shape(out)[2:]))


def _from_builtin(match: Match, causality: Causality) -> Node:
    root, emit, args = match.root, match.emit, arguments(match.root)
    require(not args["dropout_p"], "it drops attention weights at random")
    require(not isinstance(args["scale"], Node), "its scale depends on a dynamic size")
    require(not args["is_causal"] or args["attn_mask"] is None, "it has both `is_causal` and a mask")
    (q, q_factor), (k, k_factor), v = _bare(match, args["query"]), _bare(match, args["key"]), args["value"]
    lead, width = shape(root)[:-2], shape(q)[-1]
    require(isinstance(width, int), "its head size is dynamic")
    if args["enable_gqa"]:
        k, v = (emit(aten.repeat_interleave.self_int, x, lead[-1] // shape(x)[-3], -3) for x in (k, v))
    scores = Scores(q_factor * k_factor * (width**-0.5 if args["scale"] is None else args["scale"]))
    if (mask := args["attn_mask"]) is not None:
        term = Term("keep", mask, -math.inf) if val(mask).dtype == torch.bool else Term("add", mask, 1.0)
        scores.terms.append((term, root))
    folded = batch_and_heads(q, lead)
    out = _emit_attention(match, causality, [with_four_axes(emit, x, lead, folded) for x in (q, k, v)], scores, folded)
    if args["is_causal"]:
        out.update_arg(4, True)
    if (mask := arguments(out)["mask"]) is not None:
        out = zero_blind_queries(emit, out, mask)  # the builtin gives 0 where a softmax gives NaN
    return _restore(match, out, lead)


def _by_hand() -> Pattern:
    softmax = capture("softmax", op((aten.softmax, aten._softmax), ...))
    harmless = (RESHAPE, aten.clone, aten.dropout)
    weights = capture("weights", through(lambda node: is_op(node, *harmless) or is_float_cast(node), softmax))
    einsum = op(aten.einsum, ANY, one_of([weights, ANY], [ANY, weights]), ...)
    return einsum | op(PRODUCTS[:-1], weights, ANY) | op(PRODUCTS[:-1], ANY, weights)


def _split(node: Node, is_first: Callable[[Node, str, str], bool]) -> tuple[Node, str, Node, str, str]:
    """A product's operand that passes `is_first` and its labels, the other and its labels, and the result's labels."""
    product = Contraction.of(node)
    if product is None or len(product.operands) != 2:
        raise Miss(_UNFIT)
    pairs = list(zip(product.operands, product.labels, strict=True))
    first, second = pairs if is_first(*pairs[0], product.result) else pairs[::-1]
    return *first, *second, product.result


def _only(labels: set[str]) -> str:
    require(len(labels) == 1, _UNFIT)
    return labels.pop()


def _is_attention(path: list[Node], root: Node) -> bool:
    """A softmax of a product with a weight is a router, and one that is multiplied by a weight is a look-up."""
    products = (Contraction.of(path[-1]), Contraction.of(root))
    return not any(product is None or is_static(product.operands[-1]) for product in products)


def _from_products(match: Match, causality: Causality) -> Node | None:
    """Labels name the axes of each product. The scores' axes count from the end, which reshapes leave in place."""
    softmax, emit = match["softmax"], match.emit
    path = path_to_product(source(softmax))
    if path is None or not _is_attention(path, match.root):
        return None
    match.claim(path)
    require(not any(is_op(node, aten.dropout) for node in match.nodes), "it drops attention weights at random")

    weights, w_labels, v, v_labels, out_labels = _split(match.root, lambda x, own, result: x is match["weights"])
    key_axis = arguments(softmax)["dim"] % val(softmax).ndim - val(softmax).ndim
    summed, value = _only(set(w_labels + v_labels) - set(out_labels)), _only(set(v_labels) - set(w_labels))
    require(w_labels.find(summed) - len(w_labels) == key_axis, "its softmax is not over the keys")
    require(val(path[-1]).ndim >= -key_axis, _UNFIT)
    k, k_labels, q, q_labels, labels = _split(path[-1], lambda x, own, result: result[key_axis] in own)
    key, feature = labels[key_axis], _only(set(q_labels + k_labels) - set(labels))
    own = [axis for axis in range(-min(len(labels), len(w_labels)), 0) if labels[axis] not in k_labels]
    require(own and key not in q_labels and feature in q_labels and feature in k_labels, _UNFIT)
    # Of several axes that only the queries have, the others are heads that share their keys.
    query_axis = max(own, key=lambda axis: (shape(path[-1])[axis] == shape(softmax)[key_axis], axis))
    require(w_labels[query_axis] not in v_labels and summed in v_labels, _UNFIT)
    for node in filter(lambda node: is_op(node, RESHAPE), match.nodes):
        in_place = {query_axis, key_axis} == {-2, -1} and shape(node)[-2:] == shape(source(node))[-2:]
        require(in_place, "its scores are reshaped across tokens")
    scores = Scores.read(path, key_axis)
    match.claim(scores.extra)
    match.require_precision(val(match.root).dtype)

    def leading(all_labels: str, node: Node) -> tuple[str, tuple[Any, ...]]:
        axes = [axis for axis in range(-len(all_labels), 0) if axis not in (query_axis, key_axis)]
        return "".join(all_labels[axis] for axis in axes), tuple(shape(node)[axis] for axis in axes)

    (before, lead), (after, out_lead) = leading(labels, path[-1]), leading(w_labels, weights)
    (q, q_factor), (k, k_factor) = _bare(match, q), _bare(match, k)
    scores.scale *= q_factor * k_factor
    folded = batch_and_heads(q, lead)
    q = arrange(emit, q, q_labels, before + labels[query_axis] + feature)
    k = arrange(emit, k, k_labels, before + key + feature)
    v = arrange(emit, v, v_labels, after + summed + value)
    shared = all(size in (1, full) for size, full in zip(shape(v), out_lead, strict=False))
    require(shared and shape(q)[-1] == shape(k)[-1] and shape(k)[-2] == shape(v)[-2], _UNFIT)
    operands = [with_four_axes(emit, x, sizes, folded) for x, sizes in ((q, lead), (k, lead), (v, out_lead))]
    out = _emit_attention(match, causality, operands, scores, folded, (query_axis, key_axis))
    return arrange(emit, _restore(match, out, out_lead), after + w_labels[query_axis] + value, out_labels)


@graph_pass
def match_attention(gm: GraphModule) -> Report:
    """Replace each attention by `attention`, with tokens before heads.

    A mask that is causal or a sliding window at every length becomes `causal` and `window`, and a bias in
    proportion to the distance becomes `slopes`. Any other stays `mask`. In the graph of an encoder-decoder model,
    attention may also become `encoder_attention` or `cross_attention`.
    """
    causality = Causality()

    def replace(match: Match) -> Node | None:
        if is_op(match.root, ops.head_major_attention):
            return _from_interface(match, causality)
        return (_from_products if "softmax" in match.captures else _from_builtin)(match, causality)

    report = rewrite(gm, op((ops.head_major_attention, aten.scaled_dot_product_attention), ...) | _by_hand(), replace)
    if report.matches:
        simplify(gm)
        share_repeated_heads(gm)
    if encoder_inputs(gm):
        report.misses += settle_attention(gm, causality).misses
    return report
