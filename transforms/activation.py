"""Recognises activations by probing, and gives a gated one's gate and up a single product."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.activation import FUNCTIONS, Activation
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    RESHAPE,
    SLICE,
    Builder,
    ancestors,
    args_of,
    arguments,
    aten,
    inputs_of,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    shape,
    source,
    val,
)
from autodeploy.transforms.pattern import capture, is_number
from autodeploy.transforms.probe import evaluate, same
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, Miss, require, rewrite

_PRODUCTS = (LINEAR, ops.expert_linear)
_NONLINEAR = (aten.silu, aten.gelu, aten.sigmoid, aten.tanh, aten.erf, aten.relu)
_MAX_NODES = 24  # of an activation; without a bound, a search would walk the whole residual stream


def _pointwise_region(root: Node) -> list[Node]:
    budget = itertools.count(_MAX_NODES, -1)
    return ancestors([root], lambda node: is_pointwise(node) and not is_static(node) and next(budget) > 0)


def _candidates(region: list[Node], gated: bool) -> Iterator[Activation]:
    """Every known activation whose constants appear in `region`."""

    def constants(*targets: Any) -> list[float]:
        found = (x for node in region if is_op(node, *targets) for x in arguments(node).values() if is_number(x))
        return sorted({float(x) for x in found})

    limits = [None, *(x for x in constants(aten.clamp, aten.clamp_max) if x > 0)]
    for limit, shift in itertools.product(limits, [0.0, *(constants(aten.add) if gated else [])]):
        yield from (Activation(function, gated, 1.0, limit, shift) for function in FUNCTIONS)
        yield from (Activation("silu", gated, alpha, limit, shift) for alpha in constants(aten.mul))


def identify_activation(root: Node, region: list[Node], operands: list[Node]) -> tuple[Activation, list[Node]]:
    """The activation that the pointwise `region` applies to one or two `operands`, and those in gate, up order."""
    numbers = [abs(x) for node in region for x in (*args_of(node), *node.kwargs.values()) if is_number(x)]
    # Both sides of every constant, since any of them may be a threshold.
    edges = torch.tensor([0.0, 30.0, 1e3, 1e5, *(x * f for x in numbers if x < 1e30 for f in (0.9, 1.1))])
    points = torch.cat((torch.linspace(-6, 6, 25) + 0.01, edges, -edges)).double()
    grid = torch.cartesian_prod(points, points) if len(operands) == 2 else points[:, None]
    for ordered in itertools.permutations(operands):
        result = evaluate(root, {node: grid[:, i, None] for i, node in enumerate(ordered)})
        for activation in _candidates(region, len(operands) == 2):
            if same(activation(grid), result, 1e-6):  # models write constants such as sqrt(2 / pi) to 8 digits
                return activation, list(ordered)
    raise Miss(f"it is none of {', '.join(FUNCTIONS)}, plain or gated")


class _Columns(NamedTuple):
    """Some outputs of a product."""

    product: Node
    start: int
    end: int
    step: int
    path: list[Node]

    @staticmethod
    def of(node: Node) -> "_Columns | None":
        path = [node]
        bounds: Any = (0, shape(node)[-1], 1)
        if is_op(node, SLICE) and node.args[1] == val(node).ndim - 1:
            bounds = node.args[2:]
            path.append(source(node))
        if is_op(path[-1], RESHAPE) and shape(path[-1])[-1] == shape(source(path[-1]))[-1]:
            path.append(source(path[-1]))
        return _Columns(path[-1], bounds[0], bounds[1], bounds[2], path) if is_op(path[-1], *_PRODUCTS) else None

    @property
    def operands(self) -> tuple[Any, ...]:
        """What the product reads besides its weight and bias."""
        return self.product.target, *(
            x for name, x in arguments(self.product).items() if name not in ("weight", "bias")
        )

    def rows_of(self, name: str, emit: Builder) -> Node | None:
        tensor = arguments(self.product)[name]
        axis = -2 if name == "weight" else -1
        return tensor and emit(SLICE, tensor, axis, self.start, self.end, self.step)


def _gate_and_up(match: Match, gate_node: Node, up_node: Node) -> Node:
    """One product whose outputs are `[gate | up]`."""
    emit, gate, up = match.emit, _Columns.of(gate_node), _Columns.of(up_node)
    if gate is None or up is None or gate.operands != up.operands:
        raise Miss("its gate and up are not products of the same input")
    width = shape(gate_node)[-1]
    if gate.product is up.product and (gate[1:4], up[1:4]) == ((0, width, 1), (width, shape(up.product)[-1], 1)):
        return gate.product
    match.claim(gate.path + up.path)
    weights, biases = ([part.rows_of(name, emit) for part in (gate, up)] for name in ("weight", "bias"))
    require(biases.count(None) != 1, "only one of its gate and up has a bias")
    bias = biases[0] and emit(aten.cat.default, biases, -1)
    return emit(gate.operands[0], *gate.operands[1:], emit(aten.cat.default, weights, -2), bias)


def _replace(match: Match) -> Node | None:
    root, emit = match.root, match.emit
    region = _pointwise_region(root)
    operands = inputs_of(region)
    if not any(is_op(node, *_NONLINEAR) for node in region) or len(operands) > 2:
        return None
    if not all(is_tensor(x) and shape(x) == shape(root) and _Columns.of(x) for x in operands):
        return None
    match.claim(region)
    require(all(val(x).dtype == val(root).dtype for x in operands), "it changes the dtype")
    match.require_precision(val(root).dtype)
    activation, operands = identify_activation(root, region, operands)
    x = _gate_and_up(match, *operands) if activation.gated else operands[0]
    return emit.reshape(emit(ops.activate, x, str(activation)), shape(root))


def _ends_a_region(node: Node) -> bool:
    return is_tensor(node) and is_pointwise(node) and any(is_op(user, *_PRODUCTS, RESHAPE) for user in node.users)


def replace_activations(gm: GraphModule) -> Report:
    return rewrite(gm, capture("root", where=_ends_a_region), _replace)


@graph_pass
def match_activation(gm: GraphModule) -> Report:
    """Replace each activation between two products by `activate`, and merge the gate and up products."""
    return replace_activations(gm)
