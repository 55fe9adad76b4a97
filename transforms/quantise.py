"""Quantises the weights of products."""

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.rounding import round_to_fp8
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    Builder,
    ancestors,
    arguments,
    aten,
    calls,
    is_op,
    is_static,
    module_of,
    shape,
    val,
)
from autodeploy.transforms.mixture import CHOOSING
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import code_line, record_match

_PRODUCTS = (LINEAR, ops.fused_linear, ops.expert_linear, ops.moe)
_NARROW_OUTPUTS = 128
_NARROW_RATIO = 8


@graph_pass
def quantise_fp8(gm: GraphModule) -> Report:
    """Round the weights of linear layers and experts to FP8, with a scale for each output.

    The head, routers and narrow gates stay as they are, and are the misses. An engine rounds the inputs too.
    """
    kept = dict.fromkeys(_feeding(calls(gm, *CHOOSING, ops.route, ops.select_keys)), "it feeds a top-k choice")
    if calls(gm, aten.embedding) or gm.meta.get("loaded"):
        kept |= dict.fromkeys(_feeding([gm.graph.output_node()]), "it is the head")
    report = Report()
    for node in calls(gm, *_PRODUCTS):
        args = arguments(node)
        weights = [args[name] for name in ("weight", "up", "down") if name in args]
        weights = [x for x in weights if is_static(x) and val(x).ndim > 1 and not is_op(x, round_to_fp8)]
        if not weights or is_static(node):
            continue
        if reason := kept.get(node) or _why_narrow(node):
            report.misses.append(Site(module_of(node), node.name, reason, (code_line(node),)))
            continue
        emit, before = Builder(node), [code_line(node)]
        for weight in dict.fromkeys(weights):
            node.replace_input_with(weight, emit(round_to_fp8, weight))
        report.matches.append(record_match(node, before, [*emit.made, node]))
    return report


quantise_fp8.rounds = True  # type: ignore[attr-defined]


def _feeding(readers: list[Node]) -> set[Node]:
    """The linear layers whose results reach `readers` through no other product, and no norm."""
    others = (aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.layer_norm, ops.rms_norm, ops.add_rms_norm)
    between = ancestors(readers, lambda node: not is_op(node, *_PRODUCTS, *others, ops.attention))
    return {x for node in between for x in node.all_input_nodes if is_op(x, LINEAR, ops.fused_linear)}


def is_narrow(outputs: int, inputs: int) -> bool:
    """Such a matrix has few bytes to save, and its results tend to steer much else."""
    return outputs < _NARROW_OUTPUTS and outputs * _NARROW_RATIO <= inputs


def _why_narrow(node: Node) -> str | None:
    if not is_op(node, LINEAR, ops.fused_linear):
        return None
    outputs, inputs = shape(arguments(node)["weight"])
    return f"it has only {outputs} output{'s' * (outputs > 1)}, as a gate does" if is_narrow(outputs, inputs) else None
