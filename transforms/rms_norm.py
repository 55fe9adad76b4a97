"""Recognises RMS normalisation."""

import math

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import aten, is_static, is_tensor, shape, val
from autodeploy.transforms.pattern import Pattern, capture, casts, is_number, one_of, op
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite


def _pattern() -> Pattern:
    x, axes = casts(capture("x", where=is_tensor)), capture("axes")
    square = op(aten.pow, x, 2) | op(aten.square, x) | op(aten.mul, x, x)
    total = op(aten.sum, square, axes, True)
    mean = one_of(
        op(aten.mean, square, axes, True),
        op(aten.div, total, capture("count", where=is_number)),
        op(aten.mul, total, capture("per_count", where=is_number)),
    )
    variance = casts(op(aten.add, mean, capture("eps", where=is_number)) | mean)
    root = casts(op(aten.sqrt, variance) | op(aten.pow, variance, 0.5))
    inverse = casts(op(aten.rsqrt, variance) | op(aten.pow, variance, -0.5) | op(aten.reciprocal, root))
    builtin = op(aten.rms_norm, x, capture("sizes"), capture("own_weight"), capture("own_eps"))
    normed = casts(op(aten.mul, x, inverse) | op(aten.div, x, root) | builtin)
    weight = capture("weight", where=lambda node: is_tensor(node) and is_static(node))
    return casts(op(aten.mul, capture("unweighted", normed), weight)) | normed


def _replace(match: Match) -> Node | None:
    x, emit = match["x"], match.emit
    rank, width, dtype = val(x).ndim, shape(x)[-1], val(x).dtype
    weight, eps = match.get("weight"), match.get("eps", 0.0)
    if "sizes" in match.captures:
        require(len(match["sizes"]) == 1, "it normalises over several axes")
        if match["own_weight"] is not None:
            if weight is not None:
                return None
            weight = match["own_weight"]
        computed_in = val(next(node for node in match.nodes if node.target is aten.rms_norm.default)).dtype
        default_eps = torch.finfo(torch.promote_types(computed_in, torch.float32)).eps
        eps = default_eps if match["own_eps"] is None else match["own_eps"]
    else:
        require([axis % rank for axis in match["axes"] or []] == [rank - 1], "its mean is not over the last axis")
        count = 1 / match["per_count"] if match.get("per_count") else match.get("count", match.get("per_count", width))
        require(count == width or math.isclose(count, width), f"it divides a sum of {width} squares by {count:g}")
    if weight is not None:
        per_feature = val(weight).numel() == width and shape(weight)[-1:] == (width,) and val(weight).ndim <= rank
        require(per_feature, "its weight is not one number per feature")
        weight = emit.reshape(weight, (width,))
    require(val(match.root).dtype == dtype, f"it turns {dtype} into {val(match.root).dtype}")
    match.require_precision(dtype)
    round_first = "weight" in match.captures and dtype.itemsize < 4 and val(match["unweighted"]).dtype == dtype
    return emit(ops.rms_norm, x, weight, float(eps), round_first)


@graph_pass
def match_rms_norm(gm: GraphModule) -> Report:
    """Replace each RMS norm, with its casts and its weight, by `rms_norm`."""
    return rewrite(gm, _pattern(), _replace)
