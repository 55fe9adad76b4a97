"""Gives `torch.compile` the runs of plain ops between kernels. Equal runs, as in repeated layers, compile once."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from autodeploy import custom_ops as ops

_MIN_OPS = 2  # one op alone has nothing to fuse with
_CAST = torch.ops.aten.to.dtype


class Island:
    """Compiled at its first call, for any number of tokens."""

    def __init__(self, graph: Graph) -> None:
        # Dynamo guards on every stride, and those of axes of size 1 are arbitrary: inputs travel without such axes.
        self._units: list[tuple[int, ...]] = []
        self._token_axes: list[list[int]] = []
        for node in graph.find_nodes(op="placeholder"):
            shape, users = node.meta["spec"].shape, list(node.users)
            self._units.append(tuple(axis for axis, size in enumerate(shape) if size == 1))
            self._token_axes.append([axis for axis, size in enumerate(s for s in shape if s != 1) if size == -1])
            with graph.inserting_before(min(users)):
                restored = graph.call_function(torch.ops.aten.reshape.default, (node, list(shape)))
            for user in users:
                user.replace_input_with(node, restored)
        self._compiled = torch.compile(GraphModule({}, graph).forward, fullgraph=True, dynamic=False)
        self._warm = False

    def __call__(self, *inputs: Tensor) -> Any:
        inputs = tuple(x.squeeze(units).detach() for x, units in zip(inputs, self._units, strict=True))
        for x, axes in zip(inputs, self._token_axes, strict=True):
            torch._dynamo.maybe_mark_dynamic(x, axes)
        if self._warm:
            return self._compiled(*inputs)
        self._warm = True
        config: Any = torch.fx.experimental._config
        with config.patch(backed_size_oblivious=True):  # or one token would compile again
            return self._compiled(*inputs)


def _computes(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target is torch.ops.aten.sym_size.int:
        return False
    return not node.target.is_view or node.target is _CAST


def find_islands(graph: Graph, has_kernel: Callable[[Node], bool]) -> Iterator[list[Node]]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for is_kernel, group in itertools.groupby(calls, has_kernel):
        run = list(group)
        if is_kernel or sum(map(_computes, run)) < _MIN_OPS:
            continue
        inside: set[Node] = set()
        for node in reversed(run):
            unpacks_outsider = node.target is operator.getitem and node.args[0] not in run
            if _computes(node) or (not unpacks_outsider and not inside.isdisjoint(node.users)):
                inside.add(node)
        inside |= {node for node in run if node.target is operator.getitem and node.args[0] in inside}
        yield [node for node in run if node in inside]


def compile_islands(graph: Graph, has_kernel: Callable[[Node], bool]) -> None:
    """Replace each island by a call of an `Island`."""
    islands: dict[str, Island] = {}
    for nodes in list(find_islands(graph, has_kernel)):
        inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))
        outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
        inner = _extract(inputs, nodes, outputs)
        key = f"{inner} {[x.meta['spec'] for x in inputs]}"
        if key not in islands:
            islands[key] = Island(inner)
        for x in inputs:
            if x > nodes[0]:
                nodes[0].prepend(x)  # a weight, or a result of the kernel before
        with graph.inserting_before(nodes[0]):
            call = graph.create_node("call_function", islands[key], tuple(inputs), name="island")
            for index, output in enumerate(outputs):
                output.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)), propagate_meta=True)
        for node in reversed(nodes):
            graph.erase_node(node)


def _extract(inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> Graph:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta["spec"] = node.meta["spec"]
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(ops.REFERENCES.get(node.target, node.target), args, kwargs)  # type: ignore
    graph.output(tuple(copies[node] for node in outputs))
    return graph
