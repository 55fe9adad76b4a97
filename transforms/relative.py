"""Recognises a bias on the scores that each query looks up by its distance to the key."""

import torch
from torch.fx import Node

from autodeploy.transforms.graph import aten, is_tensor, shape, val
from autodeploy.transforms.heads import SWAP
from autodeploy.transforms.masks import Causality
from autodeploy.transforms.pattern import Pattern, capture, casts, fits, op
from autodeploy.transforms.rewrite import Match, Miss, require

_UNKNOWN = "its position bias is not a look-up by distance"


def _pattern() -> Pattern:
    looked_up = op(aten.gather, capture("table"), capture("axis"), capture("index"))
    bias = casts(op(aten.masked_fill, looked_up, capture("beyond"), 0))
    gain = capture("gain", where=lambda x: is_tensor(x) and shape(x)[-1:] == (1,))
    return bias | casts(op(aten.mul, bias, gain))


def bias_by_distance(match: Match, bias: Node, q: Node, causality: Causality) -> Node:
    """The `distance_bias` of a causal attention that equals the (batch, heads, queries, keys) `bias`."""
    for found in (binding.captures for binding in fits(_pattern(), bias)):
        table, (batch, tokens, heads, _) = found["table"], shape(q)
        extent = shape(table)[-1]
        require(shape(table) == (batch, heads, tokens, extent) and isinstance(extent, int), _UNKNOWN)
        require(found["axis"] in (-1, 3) and shape(bias) == (batch, heads, tokens, tokens), _UNKNOWN)
        index, beyond = (causality.by_distance(found[name], q) for name in ("index", "beyond"))
        if index is None or beyond is None:
            break
        distances = torch.arange(len(index))
        require(torch.equal(beyond, distances >= extent) and torch.equal(index[:extent], distances[:extent]), _UNKNOWN)
        table = match.emit(aten.mul.Tensor, table, found["gain"]) if "gain" in found else table
        require(val(table).ndim == 4, _UNKNOWN)
        return match.emit.permute(table, SWAP)
    raise Miss(_UNKNOWN)
