"""Splits a finished graph by when each part runs: at loading (recipes), for every token (body), for logits (head).

An encoder runs once for each input.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from autodeploy import custom_ops as ops
from autodeploy.compile.model import CompiledModel, Spec
from autodeploy.custom_ops.cross import EncoderInfo, store_keys
from autodeploy.errors import UnsupportedModelError
from autodeploy.frontend.export import Exported
from autodeploy.transforms.encoders import counts_of, encoder_inputs
from autodeploy.transforms.graph import (
    Builder,
    ancestors,
    arguments,
    aten,
    attribute,
    calls,
    dynamic_axes,
    inputs_of,
    is_static,
    is_tensor,
    is_view,
    module_of,
    placeholders,
    shape,
    source,
    val,
)
from autodeploy.weights.recipes import Constant, Recipe, derive


def stage(exported: Exported) -> CompiledModel:
    gm = exported.gm
    tokens = shape(placeholders(gm.graph)[0])[1]
    if exported.encoder:
        _require_a_key_per_position(gm, exported.encoder)
    _localise_sizes(gm)
    encoder = [node for node in ancestors(calls(gm, store_keys)) if node.op == "call_function" and not is_static(node)]
    body, handed, head = _split(gm, tokens, set(encoder))
    _mark_dead_residuals(gm, handed)
    weights = _Weights(gm, exported.recipes)
    sources = encoder_inputs(gm)
    ids, positions, step, caches, *packing = (node for node in placeholders(gm.graph) if node not in sources)
    return CompiledModel(
        encoder=_extract([*sources, caches, *packing], encoder, None, weights) if sources else None,
        encoder_info=exported.encoder,
        body=_extract([ids, positions, step, caches], body, tuple(handed), weights),
        head=_extract(handed, head, source(gm.graph.output_node()), weights),
        recipes={name: recipe for recipe, name in weights.names.items()},
        constants=weights.constants,
        cache_layout=gm.meta["cache_layout"],
        info=exported.info,
        max_seq_len=exported.max_seq_len,
    )


def _require_a_key_per_position(gm: GraphModule, encoder: EncoderInfo) -> None:
    """The runtime gives an input that many slots. With fewer keys, the rest would hold another request's."""
    count, each = counts_of(encoder_inputs(gm)[0]).pop(), encoder.length if encoder.features else 1
    for node in calls(gm, store_keys):
        if (found := shape(source(node))[1] / count) != each:
            raise UnsupportedModelError(
                f"Cannot compile this model: {module_of(node)} attends to {found} keys for each "
                f"{'input' if encoder.features else 'token'} of the encoder, where its config implies {each}."
            )


def _localise_sizes(gm: GraphModule) -> None:
    """Read each dynamic size off the nearest tensor before its use, so that no size crosses a cut in the graph."""
    anchors = {counts_of(node).pop(): node for node in (placeholders(gm.graph)[0], *encoder_inputs(gm)[:1])}
    for node in list(gm.graph.nodes):
        if isinstance(val(node), torch.SymInt):
            continue
        for size in [parent for parent in node.all_input_nodes if isinstance(val(parent), torch.SymInt)]:
            tokens = next((count for count in anchors if val(size).node.expr.has(count)), next(iter(anchors)))
            emit, anchor, factor = Builder(node), anchors[tokens], val(size).node.expr / tokens
            if not factor.is_Integer:
                raise UnsupportedModelError(f"Cannot compile this model: {module_of(node)} has a size of {val(size)}.")
            local = emit(aten.sym_size.int, anchor, shape(anchor).index(tokens))
            node.replace_input_with(size, local if factor == 1 else emit(operator.mul, local, int(factor)))
        if is_tensor(node):
            anchors |= {tokens: node for tokens in anchors if tokens in shape(node)}
    gm.graph.eliminate_dead_code()


def _split(gm: GraphModule, tokens: Any, encoder: set[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The body, the values that it hands over, and the head. Only cached ops need the tokens that yield no logits."""

    def has_a_row_per_token(node: Node) -> bool:
        if not is_tensor(node) or not (axes := dynamic_axes(node)):
            return False
        return shape(node)[axes[0]] == tokens and math.prod(shape(node)[: axes[0]]) == 1

    dynamic = [x for x in gm.graph.nodes if x.op == "call_function" and not is_static(x) and x not in encoder]
    needed = [node for node in calls(gm, *ops.CACHED) if node not in encoder]
    while True:
        inside = set(ancestors(needed))
        head = [node for node in dynamic if node not in inside]
        handed = [node for node in inputs_of([*head, gm.graph.output_node()]) if not is_static(node)]
        awkward = [node for node in handed if not has_a_row_per_token(node)]
        if not awkward:
            return [node for node in dynamic if node in inside], handed, head
        needed += [user for node in awkward for user in node.users]


def _mark_dead_residuals(gm: GraphModule, handed: list[Node]) -> None:
    """A product may overwrite its residual if that is fresh memory of which it is the last reader."""
    for node in calls(gm, ops.fused_linear):
        args = arguments(node)
        residual = args["residual"]
        if residual is None or is_view(residual) or is_static(residual) or residual.op != "call_function":
            continue
        others = [user for user in residual.users if user is not node]
        last_reader = all(user < node and not is_view(user) for user in others) and args["x"] is not residual
        if last_reader and residual not in handed:
            node.args, node.kwargs = tuple((args | {"residual_is_dead": True}).values()), {}


class _Weights:
    """Turns each value that needs no input into a named recipe."""

    def __init__(self, gm: GraphModule, known: dict[str, Recipe]) -> None:
        self._gm, self._known = gm, known
        self.names: dict[Recipe, str] = {}
        self.constants: dict[str, torch.Tensor] = {}

    def name(self, node: Node) -> str:
        return self.names.setdefault(self._recipe(node), f"weight_{len(self.names)}")

    def _recipe(self, node: Node) -> Recipe:
        if node.op == "get_attr":
            name = str(node.target)
            if name in self._known:
                return self._known[name]
            tensor = self.constants[name] = attribute(self._gm, node).detach()
            return Constant(tuple(tensor.shape), tensor.dtype, name)
        call, item = node.args if node.target is operator.getitem else (node, None)
        assert isinstance(call, Node) and isinstance(item, int | None)
        return derive(val(node), call.target, *map_arg((call.args, call.kwargs), self._recipe), item)  # type: ignore[arg-type]


def _extract(inputs: Sequence[Node], nodes: Sequence[Node], result: Any, weights: _Weights) -> Graph:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.get_attr(weights.name(node))
        return copies[node]

    for node in nodes:
        copies[node] = graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), copy_of), node.name)
    graph.output(map_arg(result, copy_of))
    for node, copy in copies.items():
        if is_tensor(node):
            copy.meta["spec"] = Spec(
                tuple(size if isinstance(size, int) else -1 for size in shape(node)), val(node).dtype
            )
    return graph
