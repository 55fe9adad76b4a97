"""Fewer collectives, and collectives fused with their neighbours. These passes run on one rank's graph."""

import itertools

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.collectives import all_reduce, all_reduce_rms_norm, linear_all_reduce
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    RESHAPE,
    SLICE,
    Builder,
    ancestors,
    arguments,
    aten,
    calls,
    is_op,
    is_tensor,
    shape,
    source,
    substitute,
    val,
)
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import code_line, record_match
from autodeploy.transforms.sharding.rules import is_product

_LINEAR_IN_A_SUM = (RESHAPE, aten.mul.Tensor, aten.sum.dim_IntList)


def _only_from(node: Node, target: object, through: tuple[object, ...] = (RESHAPE,)) -> Node | None:
    """The call of `target` that `node` comes from `through` other ops, if nothing else reads any of them."""
    if not is_tensor(node) or len(node.users) > 1 or len(next(iter(node.users)).all_input_nodes) < _tensors(node):
        return None
    if is_op(node, target):
        return node
    found = (_only_from(x, target, through) for x in node.all_input_nodes) if is_op(node, *through) else ()
    return next(filter(None, found), None)


def _tensors(node: Node) -> int:
    """How many tensors its reader takes. It has fewer inputs than that if it takes one twice, as in `x * x`."""
    return sum(map(is_tensor, next(iter(node.users)).args))


@graph_pass
def fuse_all_reduces(gm: GraphModule) -> Report:
    """Make one all-reduce of two that are added up, as with a shared expert, or that are small and independent."""
    return _merge_added(gm) + _merge_small(gm)


def _merge_small(gm: GraphModule) -> Report:
    """Such as the sums of squares of the queries and of the keys."""
    report = Report()
    for a, b in itertools.pairwise(calls(gm, all_reduce)):
        if a._erased or (shape(a), val(a).dtype) != (shape(b), val(b).dtype) or shape(a)[-1] != 1:
            continue
        if a in ancestors([b], lambda node, a=a: node >= a):  # type: ignore[misc]
            continue
        before, emit = [code_line(a), code_line(b)], Builder(a)
        emit.hoist(source(b))
        merged = emit(all_reduce, emit(aten.cat.default, [source(a), source(b)], -1))
        pieces = [emit(SLICE, merged, -1, index, index + 1) for index in (0, 1)]
        for node, piece in zip((a, b), pieces, strict=True):
            substitute(node, piece)
        report.matches.append(record_match(merged, before, emit.made))
    return report


def _merge_added(gm: GraphModule) -> Report:
    report = Report()
    for total in calls(gm, aten.add.Tensor):
        sums = [_only_from(x, all_reduce, _LINEAR_IN_A_SUM) for x in total.args]  # type: ignore[arg-type]
        if not all(sums) or not total.meta.get("whole"):  # a sum times a split value differs between the ranks
            continue
        before, emit = [code_line(node) for node in (*filter(None, sums), total)], Builder(total.next)
        for node in filter(None, sums):
            substitute(node, source(node))
        merged = emit(all_reduce, total)
        total.replace_all_uses_with(merged, delete_user_cb=lambda user, merged=merged: user is not merged)  # type: ignore
        report.matches.append(record_match(merged, before, [total, merged]))
    return report


@graph_pass
def fuse_allreduce_residual_rms_norm(gm: GraphModule) -> Report:
    """Compute a sum over ranks, the residual sum and its norm together. Needs `fuse_residual_norm`."""
    report = Report()
    for norm in calls(gm, ops.add_rms_norm):
        a, b, *rest = arguments(norm).values()
        for term, residual in ((a, b), (b, a)):
            if reduced := _only_from(term, all_reduce):
                emit, before = Builder(norm), [code_line(reduced), code_line(norm)]
                fused = emit(all_reduce_rms_norm, emit.reshape(source(reduced), shape(term)), residual, *rest)
                substitute(norm, fused)
                report.matches.append(record_match(fused, before, emit.made))
                break
    return report


@graph_pass
def fuse_linear_allreduce(gm: GraphModule) -> Report:
    """Make a product part of the collective that sums it, so that some rows can be sent while more are computed."""
    report = Report()
    for node in calls(gm, all_reduce, all_reduce_rms_norm):
        product = _only_from(source(node), LINEAR)
        if product is None or not is_product(product) or arguments(node).get("weight") is not None:
            continue
        emit, before = Builder(node), [code_line(product), code_line(node)]
        x, weight, bias = arguments(product).values()
        if is_op(node, all_reduce):
            fused = emit.reshape(emit(linear_all_reduce, x, weight, bias), shape(node))
        else:
            fused = emit.amend(node, x=x, weight=weight, bias=bias)
        substitute(node, fused)
        report.matches.append(record_match(fused, before, emit.made))
    return report
