"""Recognises attention."""

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.pattern import op
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, rewrite


def _from_interface(match: Match) -> Node:
    *operands, scale, window, softcap, sinks = match.root.args
    q, k, v = (match.emit.permute(x, (0, 2, 1, 3)) for x in operands)
    return match.emit(ops.attention, q, k, v, scale, True, window, softcap, sinks)


@graph_pass
def match_attention(gm: GraphModule) -> Report:
    """Replace each attention by `attention`, with tokens before heads."""
    return rewrite(gm, op(ops.head_major_attention, ...), _from_interface)
