"""Recognises RMS normalisation."""

import math

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import aten, is_static, is_tensor, shape, val
from autodeploy.transforms.pattern import ANY, Pattern, capture, casts, one_of, op, reshapes
from autodeploy.transforms.probe import number
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite

_NEGLIGIBLE_LENGTH = 1e-12  # a floor this low differs from an epsilon only for rows that are as good as zero


def _constant(name: str) -> Pattern:
    return capture(name, where=lambda value: number(value) is not None)


def _divided(pattern: Pattern) -> Pattern:
    return op(aten.div, pattern, _constant("divisor")) | op(aten.mul, pattern, _constant("factor"))


def _pattern() -> Pattern:
    x, axes = casts(capture("x", where=is_tensor)), capture("axes")
    square = op(aten.pow, x, 2) | op(aten.square, x) | op(aten.mul, x, x)
    length = op((aten.linalg_vector_norm, aten.linalg_norm, aten.norm), x, 2, axes, ANY)
    total = op(aten.sum, square, axes, ANY) | op(aten.pow, length, 2)
    mean = reshapes(op(aten.mean, square, axes, ANY) | _divided(total))
    variance = reshapes(casts(op(aten.add, mean, _constant("eps")) | mean))
    root = op(aten.sqrt, variance) | op(aten.pow, variance, 0.5) | capture("scaled_length", _divided(length))
    root = reshapes(casts(root | op(aten.add, root, _constant("late_eps"))))
    inverse = reshapes(casts(op(aten.rsqrt, variance) | op(aten.pow, variance, -0.5) | op(aten.reciprocal, root)))

    floored = capture("per_row", op(aten.clamp_min, length, _constant("floor")))

    def normed(rows: Pattern) -> Pattern:
        unit = op(aten.div, rows, op(aten.expand, floored, ANY) | floored)  # F.normalize
        usual = op(aten.mul, rows, capture("per_row", inverse)) | op(aten.div, rows, capture("per_row", root))
        return casts(usual | op(aten.mul, casts(unit), _constant("gain")) | unit)

    builtin = casts(op(aten.rms_norm, x, capture("sizes"), capture("own_weight"), capture("own_eps")))
    weight = capture("weight", where=lambda node: is_tensor(node) and is_static(node))
    weighted = casts(op(aten.mul, capture("unweighted", normed(x) | builtin), weight))
    return one_of(weighted, normed(op(aten.mul, x, weight)), normed(x), builtin)


def _require_mean_of_each_row(match: Match) -> None:
    *rows, width = shape(match["x"])
    last = [axis % (len(rows) + 1) for axis in match["axes"] or []] == [len(rows)]
    require(last, "its mean is not over the last axis")
    require(shape(match["per_row"]) == (*rows, 1), "it does not scale each row by its own mean")
    require("late_eps" not in match.captures, "its epsilon is outside the square root")
    if "floor" in match.captures:
        gain = number(match.get("gain", 1))
        exact = isinstance(width, int) and gain and math.isclose(gain, width**0.5, rel_tol=1e-6)
        require(exact, f"it scales {width} features to a length of {gain:g}")
        require(0 <= (number(match["floor"]) or 0) <= _NEGLIGIBLE_LENGTH, "it has a least length, and no epsilon")
    if match.captures.keys() & {"divisor", "factor"}:
        count = number(match.get("divisor")) or 1 / (number(match.get("factor")) or math.inf)
        count *= abs(count) if "scaled_length" in match.captures else 1
        exact = isinstance(width, int) and math.isclose(count, width)
        require(exact, f"it divides a sum of {width} squares by {count:g}")


def _replace(match: Match) -> Node | None:
    x, emit = match["x"], match.emit
    rank, width, dtype = val(x).ndim, shape(x)[-1], val(x).dtype
    weight, eps = match.get("weight"), number(match.get("eps")) or 0.0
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
        _require_mean_of_each_row(match)
        eps = eps or (number(match.get("floor")) or 0.0) ** 2 / (width if "floor" in match.captures else 1)
    if weight is not None:
        per_feature = val(weight).numel() == width and shape(weight)[-1:] == (width,) and val(weight).ndim <= rank
        require(per_feature, "its weight is not one number per feature")
        weight = emit.reshape(weight, (width,))
    require(shape(match.root) == shape(x), "it broadcasts its input")
    require(val(match.root).dtype == dtype, f"it turns {dtype} into {val(match.root).dtype}")
    match.require_precision(dtype)
    round_first = "unweighted" in match.captures and dtype.itemsize < 4 and val(match["unweighted"]).dtype == dtype
    return emit(ops.rms_norm, x, weight, float(eps), round_first)


@graph_pass
def match_rms_norm(gm: GraphModule) -> Report:
    """Replace each RMS norm, with its casts and its weight, by `rms_norm`."""
    return rewrite(gm, _pattern(), _replace)
