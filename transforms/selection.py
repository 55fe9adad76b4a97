"""Recognises how sparse attention chooses its keys: the top of a weighted sum of rectified products."""

import operator
from typing import Any

import torch
from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import CAST, aten, is_op, shape, source, val
from autodeploy.transforms.masks import Causality, Term
from autodeploy.transforms.pattern import ANY, Pattern, capture, fits, is_float_cast, is_number, op, reshapes, through
from autodeploy.transforms.rewrite import Match, Miss, require

_UNKNOWN = "its keys are chosen in a way that is not recognised"


def _pattern() -> Pattern:
    product = capture("product", op(aten.matmul, capture("q"), capture("k")))
    rectified = op(aten.relu, op(aten.mul, product, capture("factor", where=is_number)) | product)
    summed = capture("summed", op(aten.matmul, capture("weights"), rectified))
    scores = capture("scores", op(aten.add, reshapes(summed), capture("mask")))
    top = op(aten.topk, scores, capture("count"), capture("axis"), True, ANY)
    return through(lambda node: is_op(node, CAST), op(operator.getitem, top, 1))


def _most(count: Any, tokens: Any) -> int:
    """The constant in `min(constant, tokens)`."""
    if isinstance(count, int):
        return count
    expression = val(count).node.expr
    limits = [x for x in expression.args if x != tokens] if type(expression).__name__ == "Min" else []
    require(len(limits) == 1 and limits[0].is_Integer and tokens in expression.args, _UNKNOWN)
    return int(limits[0])


def _narrow(match: Match, x: Node) -> Node:
    """`x` before it was widened for the product."""
    if is_float_cast(x) and val(x).element_size() > val(source(x)).element_size():
        return source(x)
    if is_op(x, aten.reshape, aten.permute) and (inner := _narrow(match, source(x))) is not source(x):
        return match.emit(x.target, inner, *x.args[1:])
    return x


def selection_for(match: Match, indices: Node, causality: Causality) -> Node:
    """`select_keys` in place of the `indices` of a causal attention. They differ only in keys that it cannot see."""
    for binding in fits(_pattern(), indices):
        found, emit = binding.captures, match.emit
        if val(found["q"]).ndim != 4:
            continue
        batch, tokens, heads, size = shape(found["q"])
        expected = {
            "k": (batch, 1, size, tokens),
            "weights": (batch, tokens, 1, heads),
            "scores": (batch, tokens, tokens),
        }
        if any(shape(found[name]) != sizes for name, sizes in expected.items()) or found["axis"] not in (-1, 2):
            continue
        q, k = _narrow(match, found["q"]), emit.permute(_narrow(match, found["k"]), (0, 3, 1, 2))
        options = causality.options([Term("add", found["mask"], 1.0)], (-2, -1), q, k)
        require(options == {"causal": True, "window": None}, "its keys are not chosen among all earlier ones")
        require(found.get("factor", 1) > 0, _UNKNOWN)  # and then it does not change the order
        dtype = torch.promote_types(val(q).dtype, val(k).dtype)
        weights = emit.reshape(found["weights"], (batch, tokens, heads))
        return emit(ops.select_keys, emit.cast(q, dtype), emit.cast(k, dtype), weights, _most(found["count"], tokens))
    raise Miss(_UNKNOWN)
