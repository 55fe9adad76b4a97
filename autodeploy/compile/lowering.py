"""Chooses an implementation for each op, and turns the graphs into plain Python functions."""

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from autodeploy import custom_ops as ops
from autodeploy.compile.islands import Island, compile_islands
from autodeploy.compile.model import CompiledModel
from autodeploy.errors import UnsupportedModelError
from autodeploy.runtime.config import Program

_LINEAR = torch.ops.aten.linear.default


class Kernels:
    """The ops' torch references."""

    name = "torch"

    def refusal(self, node: Node) -> str | None:
        return None

    def implementation(self, op: Any) -> Callable[..., Any]:
        return ops.REFERENCES.get(op, torch.nn.functional.linear if op is _LINEAR else op)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        from autodeploy.custom_ops import triton

        self._triton = triton
        self.launcher = triton.Launcher(triton.Target.of(device), device)

    def refusal(self, node: Node) -> str | None:
        if node.target not in self._triton.KERNELS:
            return None
        names = (argument.name for argument in node.target._schema.arguments)  # type: ignore[union-attr]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        return self._triton.unsupported(node.target, map_arg(given, lambda x: x.meta.get("spec")), self.launcher.target)  # type: ignore

    def implementation(self, op: Any) -> Callable[..., Any]:
        if op not in self._triton.KERNELS:
            return super().implementation(op)
        return functools.partial(self._triton.KERNELS[op], self.launcher)


def has_kernel(node: Node) -> bool:
    """Whether a node is a fused op, or a product with a weight. `torch.compile` may have all the others."""
    if node.target is _LINEAR:
        weight, *bias = node.all_input_nodes[1:] or [node]
        sizes = [x.meta["spec"].shape for x in (weight, *bias) if x.op == "get_attr"]
        return len(sizes) == 1 + len(bias) and len(sizes[0]) == 2 and sizes[1:] in ([], [sizes[0][:1]])
    return node.target in ops.REFERENCES and node.target is not ops.rope


def column_major_weights(model: CompiledModel, kernels: Kernels, device: torch.device) -> set[str]:
    """With few tokens, a CPU's float32 product is up to twice as fast when the outputs are the weight's inner axis."""
    if device.type != "cpu" or isinstance(kernels, TritonKernels):
        return set()
    matrices = {_LINEAR: (1,), ops.fused_linear: (1,), ops.expert_linear: (2,), ops.moe: (3, 4)}
    products = (node for node in (*model.body.nodes, *model.head.nodes) if has_kernel(node))
    weights = (node.args[index] for node in products for index in matrices.get(node.target, ()))
    return {str(x.target) for x in weights if x.op == "get_attr" and x.meta["spec"].dtype == torch.float32}


def require_support(model: CompiledModel, kernels: Kernels) -> None:
    for node in (*model.body.nodes, *model.head.nodes):
        if has_kernel(node) and (reason := kernels.refusal(node)):
            raise UnsupportedModelError(f"Cannot run `{node.name}`: {reason}. attn_backend='torch' runs it, slowly.")


def lower(
    model: CompiledModel, weights: Mapping[str, Tensor], kernels: Kernels, device: torch.device, use_compile: bool
) -> Program:
    body, head = (_function(graph, weights, kernels, device, use_compile) for graph in (model.body, model.head))
    axes = [node.meta["spec"].shape.index(-1) for node in model.head.find_nodes(op="placeholder")]
    logits_width = min(model.head.output_node().all_input_nodes[0].meta["spec"].shape[-1], model.info.vocab_size)
    sample = kernels.implementation(ops.sample)
    return Program(body, axes, head, sample, model.cache_layout, model.info.vocab_size, logits_width, device)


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
        if has_kernel(node) or isinstance(node.target, Island):
            attributes[node.name] = kernels.implementation(node.target)
            with graph.inserting_before(node):
                node.args = (graph.get_attr(node.name), *node.args)
            node.target = operator.call
    code = graph.python_code("self")
    exec(compile(code.src, "<autodeploy program>", "exec"), code.globals)
    return functools.partial(code.globals.pop("forward"), SimpleNamespace(**attributes))
