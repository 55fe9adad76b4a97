"""Chooses an implementation for each op, and turns the graphs into plain Python functions."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from autodeploy import custom_ops as ops
from autodeploy.compile.islands import Island, compile_islands
from autodeploy.compile.kernels import Kernels
from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops import collectives, cpu
from autodeploy.errors import UnsupportedModelError
from autodeploy.runtime.config import Program

_LINEAR = torch.ops.aten.linear.default
# `torch.compile` would only call it, and compile again for each batch size.
_CONVOLUTION = torch.ops.aten.conv1d.default
LAYER_NORM = torch.ops.aten.layer_norm.default
"""It goes to a kernel when `torch.compile` has nothing to fuse it with."""
_MATRIX_ARGUMENTS: dict[Any, tuple[int, ...]] = {
    _LINEAR: (1,),
    ops.fused_linear: (1,),
    ops.expert_linear: (2,),
    ops.moe: (3, 4),
    collectives.linear_all_reduce: (1,),
    collectives.all_reduce_rms_norm: (5,),
}
_PACKED = "_packed"


def has_kernel(node: Node) -> bool:
    """Whether a node is a fused op, or a product with a weight. `torch.compile` may have all the others."""
    if node.target is _LINEAR:
        weight, *bias = node.all_input_nodes[1:] or [node]
        sizes = [x.meta["spec"].shape for x in (weight, *bias) if x.op == "get_attr"]
        return len(sizes) == 1 + len(bias) and len(sizes[0]) == 2 and sizes[1:] in ([], [sizes[0][:1]])
    return (node.target in ops.REFERENCES and node.target is not ops.rope) or node.target is _CONVOLUTION


def matrices_of(node: Node) -> list[Node]:
    """The weights that a node multiplies by."""
    places = _MATRIX_ARGUMENTS.get(node.target, ()) if has_kernel(node) else ()
    return [x for index, x in enumerate(node.args) if index in places and isinstance(x, Node) and x.op == "get_attr"]


def _pack_matrices(model: CompiledModel, weights: dict[str, Any]) -> None:
    """Add each matrix in a CPU's layout, and drop the plain one unless it has another use, such as an embedding."""
    nodes = model.nodes
    plain = {x.target for node in nodes for x in node.all_input_nodes if x not in matrices_of(node)}
    for name in dict.fromkeys(str(x.target) for node in nodes for x in matrices_of(node)):
        weights[name + _PACKED] = cpu.pack(weights[name] if name in plain else weights.pop(name))


def require_support(model: CompiledModel, kernels: Kernels) -> None:
    for node in model.nodes:
        if has_kernel(node) and (reason := kernels.refusal(node)):
            remedy = "Use attn_backend='triton'" if "FlashInfer" in reason else "attn_backend='torch' runs it, slowly"
            raise UnsupportedModelError(f"Cannot run `{node.name}`: {reason}. {remedy}.")


def lower(
    model: CompiledModel, weights: dict[str, Tensor], kernels: Kernels, device: torch.device, use_compile: bool
) -> Program:
    """It takes `weights` over. On a GPU it does not read them, so they may still be loading."""
    if device.type == "cpu" and kernels.name == Kernels.name:
        _pack_matrices(model, weights)
    *encoder, body, head = (_function(graph, weights, kernels, device, use_compile) for graph in model.graphs)
    axes = [node.meta["spec"].shape.index(-1) for node in model.head.find_nodes(op="placeholder")]
    logits_width = min(model.head.output_node().all_input_nodes[0].meta["spec"].shape[-1], model.info.vocab_size)
    sizes = (model.cache_layout, model.info.vocab_size, logits_width, device)
    return Program(body, axes, head, kernels.implementation, *sizes, next(iter(encoder), None), model.encoder_info)


def _function(
    source: Graph, weights: Mapping[str, Tensor], kernels: Kernels, device: torch.device, use_compile: bool
) -> Callable[..., Any]:
    graph = Graph()
    graph.output(graph.graph_copy(source, {}))
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
        )  # type: ignore
    if use_compile:
        compile_islands(graph, has_kernel)
    # Graphs and GraphModules have reference cycles, so whatever holds device memory stays outside them.
    attributes: dict[str, Any] = dict(weights)
    for node in list(graph.nodes):
        if has_kernel(node) or node.target is LAYER_NORM or isinstance(node.target, Island):
            attributes[node.name] = kernels.implementation(node.target)
            with graph.inserting_before(node):
                for matrix in matrices_of(node):
                    if (name := f"{matrix.target}{_PACKED}") in weights:
                        node.replace_input_with(matrix, graph.get_attr(name))
                node.args = (graph.get_attr(node.name), *node.args)
            node.target = operator.call
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    code = graph.python_code("self")
    exec(compile(code.src, "<autodeploy program>", "exec"), code.globals)
    return functools.partial(code.globals.pop("forward"), SimpleNamespace(**attributes))
