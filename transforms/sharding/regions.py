"""Finds the regions that tensor parallelism can split: from some products' outputs to other products' inputs.

Each axis of each value is a vertex, joined to the axes that it is computed from. No edge crosses a product, so the
connected components are the residual stream, and what lies between leaving it and joining it again.
"""

from contextlib import suppress
from typing import NamedTuple

import networkx as nx
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.graph import (
    CAST,
    ancestors,
    args_of,
    aten,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    placeholders,
    shape,
    source,
    val,
)
from autodeploy.transforms.rewrite import Miss
from autodeploy.transforms.sharding.rules import is_product, rule_for

_WORK = (ops.attention, ops.recurrence, ops.causal_conv, ops.activate)
_LINEAR_IN_EACH_INPUT = (aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.clone, CAST)


class Region(NamedTuple):
    nodes: list[Node]
    rows: list[Node]
    """The products that end it. Each rank has some of their inputs, and so a term of their result."""

    @property
    def columns(self) -> list[Node]:
        """The products that start it. Each rank computes some of their outputs."""
        return list(filter(is_product, self.nodes))

    @property
    def mixer(self) -> Node | None:
        """The attention or the recurrence whose heads it is split by."""
        return next((x for x in self.nodes if is_op(x, ops.attention, ops.recurrence) and shape(x)[2] > 1), None)

    @property
    def is_worth_a_collective(self) -> bool:
        """Without attention or an activation, it is a narrow latent that the next products read whole."""
        return any(
            is_op(node, *_WORK) or (is_pointwise(node) and not is_op(node, *_LINEAR_IN_EACH_INPUT))
            for node in self.nodes
        )


def token_embeddings(gm: GraphModule) -> list[Node]:
    """Look-ups in a weight of the graph's first input, or of integers computed from it, if they pick among many."""

    def is_integer(node: Node) -> bool:
        return is_tensor(node) and not val(node).is_floating_point()

    ids = placeholders(gm.graph)[0]
    lookups = gm.graph.find_nodes(op="call_function", target=aten.embedding.default)
    learned = (node for node in lookups if is_static(source(node)) and not is_integer(node))
    tall = (node for node in learned if node.args[1] is ids or shape(source(node))[0] > shape(source(node))[1])
    return [node for node in tall if ids in ancestors([args_of(node)[1]], is_integer)]


def find_regions(gm: GraphModule) -> list[Region]:
    """All but the residual stream, with attention first: a product can belong to only one."""
    axes, ends = nx.Graph(), {}
    for product in filter(is_product, gm.graph.nodes):
        ends[product] = (source(product), val(source(product)).ndim - 1)
    axes.add_nodes_from(ends.values())
    pending = list(axes)
    while pending:
        vertex = pending.pop()
        with suppress(Miss):  # the region's planner meets it again, and reports it
            for x, read in rule_for(*vertex).reads.items():
                if not is_static(x):
                    pending += [] if (x, read.axis) in axes else [(x, read.axis)]
                    axes.add_edge(vertex, (x, read.axis))

    origins, regions = {*token_embeddings(gm), *placeholders(gm.graph)}, []
    for component in nx.connected_components(axes):
        nodes = sorted({node for node, _ in component})
        if origins.isdisjoint(nodes):
            regions.append(Region(nodes, [product for product, vertex in ends.items() if vertex in component]))
    return sorted(regions, key=lambda region: (region.mixer is None, not region.is_worth_a_collective, region.rows[0]))
