"""Checks that a mixture sends each token to its chosen experts and sums their weighted results, and nothing else.

The probe runs the model's own plumbing on random choices. Real weights may be huge or absent, so a random matrix of
rank one stands in for each.
"""

import functools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from autodeploy.custom_ops import Activation
from autodeploy.transforms.experts import Product, Projection
from autodeploy.transforms.graph import (
    RESHAPE,
    SLICE,
    ancestors,
    args_of,
    arguments,
    aten,
    dynamic_axes,
    inputs_of,
    is_op,
    is_static,
    is_tensor,
    numel,
    op_name,
    shape,
    source,
    val,
)
from autodeploy.transforms.mixture import COMPARING, COUNTING, PLUMBING, Mixture
from autodeploy.transforms.pattern import is_number
from autodeploy.transforms.probe import constant, evaluate, example_shape, fill_value, random_like, same
from autodeploy.transforms.rewrite import Miss, require

_UNINITIALISED = (aten.empty, aten.empty_like, aten.new_empty)


class Network(NamedTuple):
    """The experts' layers. Each has a projection for every expert, or one for all."""

    activation: Activation
    ups: list[list[Projection]]
    down: list[Projection]
    numbers: list[int]
    """Whose each projection is. A loop over a token's choices, and then over experts, has each expert several times."""

    def once(self, layer: Sequence[Projection]) -> list[Projection]:
        return [layer[self.numbers.index(number)] for number in range(max(self.numbers) + 1)]


class Wiring(NamedTuple):
    """What a mixture reads besides its choice."""

    x: Node
    weights: Node
    """One for each choice or, if `dense`, one for each expert."""
    dense: bool
    base: Node | None
    """What the sum starts from, such as a shared expert's output."""


def _is_blank(node: Node) -> bool:
    return fill_value(node) is not None or is_op(node, *_UNINITIALISED)


def _unshaped(node: Node) -> Node:
    return _unshaped(source(node)) if is_op(node, RESHAPE) else node


def _tokens_behind(rows: Node, mixture: Mixture) -> Node:
    while rows in mixture.routed or numel(rows) != mixture.tokens * mixture.width:
        carried = [x for x in rows.all_input_nodes if is_tensor(x) and val(x).is_floating_point()]
        require(is_op(rows, *PLUMBING) and carried, "its output is not the shape of its input")
        rows = max(carried, key=lambda x: mixture.width in shape(x))
    return _unshaped(rows)


def _start_of_sum(root: Node, mixture: Mixture) -> Node | None:
    for node in ancestors([root], mixture.results.__contains__):
        for x in (
            node.all_input_nodes if is_op(node, aten.add, aten.index_add, aten.index_put, aten.scatter_add) else ()
        ):
            foreign = x not in mixture.routed and x not in mixture.results and is_tensor(x) and not is_static(x)
            if foreign and numel(x) == numel(root) and not _is_blank(_unshaped(x)):
                return _unshaped(x)
    return None


def find_wiring(root: Node, mixture: Mixture, network: Network) -> tuple[Wiring, list[Node]]:
    """The inputs from which `root` is the mixture that `network` describes, and the nodes in between."""
    x, base = _tokens_behind(network.ups[0][0].product.rows, mixture), _start_of_sum(root, mixture)
    layers = {projection.product.node for layer in (*network.ups, network.down) for projection in layer}
    layers.update(node for expert in mixture.experts for node in expert.activation)

    def region(*cuts: Node) -> list[Node]:
        def inside(node: Node) -> bool:
            if node in (x, base, mixture.ids, mixture.choice, *cuts) or is_static(node) or _is_blank(node):
                return False
            return node in layers or (is_op(node, *PLUMBING) and not _is_known_size(node) and not Product.of(node))

        return ancestors([root], inside)

    widest, reason = region(), "its experts' outputs are not weighted by the router"
    for weights in sorted({*widest, *inputs_of(widest)} - mixture.results - layers - {x, base}, reverse=True):
        if not is_tensor(weights) or not val(weights).is_floating_point() or is_static(weights) or _is_blank(weights):
            continue
        widths = [
            dense for dense in (False, True) if numel(weights) == mixture.tokens * (mixture.k, mixture.count)[dense]
        ]
        nodes = region(weights) if widths else []
        known = (x, base, mixture.ids, weights)
        if not all(n in known or is_static(n) or _is_blank(n) or _is_known_size(n) for n in inputs_of(nodes)):
            continue
        for dense in widths:
            reason = "it is not the weighted sum of each token's chosen experts"
            if _agrees(root, nodes, mixture, network, wiring := Wiring(x, weights, dense, base)):
                _require_no_thresholds([node for node in nodes if node not in layers])
                shaped_by_them = [n for n in inputs_of(nodes) if _is_blank(n) and set(n.all_input_nodes) & set(nodes)]
                return wiring, nodes + shaped_by_them
    raise Miss(reason)


def _is_known_size(node: Node) -> bool:
    return isinstance(val(node), torch.SymInt) and val(node).node.hint is not None


def _counts(node: Node) -> bool:
    if is_op(node, operator.getitem):
        return is_op(source(node), aten.sort) and args_of(node)[1] == 1
    return is_op(node, *COUNTING) or (is_op(node, aten.sum) and dynamic_axes(source(node)) != [] == dynamic_axes(node))


def _require_no_thresholds(nodes: list[Node]) -> None:
    """A probe cannot rule out a limit that it did not reach, such as a capacity for each expert."""
    for node in nodes:
        limits = is_op(node, SLICE) and arguments(node)["dim"] in dynamic_axes(source(node))
        if is_op(node, *COMPARING):
            on_weights = any(is_tensor(x) and val(x).is_floating_point() for x in node.all_input_nodes)
            on_weights = on_weights and not all(is_number(x) and x == 0 for x in node.args[1:])
            limits = on_weights or any(map(_counts, ancestors([node], set(nodes).__contains__)))
        require(not limits, f"its `{op_name(node)}` may drop tokens, at a capacity or a threshold")


class _StandIn(NamedTuple):
    """Expert e's weight is the outer product of `outputs[e]` and `inputs`."""

    outputs: Tensor
    inputs: Tensor

    def run(self, product: Product, expert: int, bias: Node | None, values: dict[Node, Any]) -> Tensor:
        operands, labels, result = product.contraction
        own = labels[product.position]
        if is_op(product.node, aten._grouped_mm):
            ends = values[arguments(product.node)["offs"]].long()
            picks = torch.searchsorted(ends, torch.arange(len(values[operands[0]])), right=True)
        elif product.weight.rows is not None:
            picks = values[product.weight.rows].reshape(example_shape(operands[product.position])[:-2])
        else:
            picks = torch.arange(len(self.outputs)) if product.is_stacked else torch.tensor(expert)
        out, summed = (own[-2], own[-1]) if product.inputs_last else (own[-1], own[-2])
        others = [i for i in range(len(operands)) if i != product.position]
        equation = ",".join([*(labels[i] for i in others), summed, own[:-2] + out]) + "->" + result
        y = torch.einsum(equation, *(values[operands[i]] for i in others), self.inputs, self.outputs[picks])
        return y + values[bias] if bias else y


def _choices(tokens: int, k: int, count: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Enough draws to choose every expert, and one in which all tokens choose alike."""
    order = torch.randperm(count, generator=generator)
    for first in range(0, count + 1, tokens * k):
        yield order[(first + torch.arange(tokens * k).view(tokens, k)) % count][
            torch.randperm(tokens, generator=generator)
        ]
    yield order[-k:].repeat(tokens, 1)


def _stand_in_for(
    layer: Sequence[Projection], network: Network, count: int, given: dict[Node, Any], generator: torch.Generator
) -> Callable[[Tensor, Tensor], Tensor]:
    """Puts stand-ins for a layer's products into `given`. Returns what they should make of rows and their experts."""
    (outputs, inputs), first = layer[0].product.sizes, layer[0].product.node
    # The gate and up may be columns of one product, which then has one stand-in.
    seeded = torch.Generator().manual_seed(zlib.crc32(first.name.encode()))
    normal = functools.partial(torch.randn, dtype=torch.float64, generator=seeded)
    stand_in, biases = _StandIn(normal(count, outputs), normal(inputs) / inputs**0.5), []
    for expert, (product, _, _) in zip(network.numbers, layer, strict=True):
        given[product.node] = functools.partial(stand_in.run, product, expert, arguments(product.node).get("bias"))
        given |= dict.fromkeys(_weight_nodes(product), lambda values: None) | {product.weight.stored: None}
    for _, bias, _ in network.once(layer):
        biases += [given.setdefault(bias, random_like(bias, generator))] if bias else []
    offsets = torch.stack(biases).view(count, outputs) if biases else torch.zeros(count, outputs)
    columns = list(layer[0].columns)
    return lambda x, ids: ((x @ stand_in.inputs)[..., None] * stand_in.outputs[ids] + offsets[ids])[..., columns]


def _weight_nodes(product: Product) -> list[Node]:
    """The nodes that pick a weight. A stand-in reads only the rows that they pick."""
    weight = product.contraction.operands[product.position]
    return ancestors([weight], lambda node: node is not product.weight.rows and not is_static(node))


def _fixed_value(node: Node) -> Tensor:
    dtype = torch.float64 if val(node).is_floating_point() else val(node).dtype
    if _is_blank(node):
        return torch.full(example_shape(node), 1 if (filled := fill_value(node)) is None else filled, dtype=dtype)
    if (value := constant(node)) is None:
        raise Miss(f"it also reads the weight `{node.name}`")
    return value.to(dtype)


def _agrees(root: Node, nodes: list[Node], mixture: Mixture, network: Network, wiring: Wiring) -> bool:
    generator, count = torch.Generator().manual_seed(0), mixture.count
    inputs = filter(None, (wiring.x, wiring.weights, wiring.base))
    given: dict[Node, Any] = {node: random_like(node, generator) for node in inputs}
    *ups, down = (_stand_in_for(layer, network, count, given, generator) for layer in (*network.ups, network.down))
    fixed = [node for node in inputs_of(nodes) if node not in given and (is_static(node) or _is_blank(node))]
    given |= {node: _fixed_value(node) for node in fixed}

    x = given[wiring.x].view(-1, 1, mixture.width)
    for ids in _choices(len(x), mixture.k, count, generator):
        weights = given[wiring.weights].view(len(x), -1)
        weights = weights.gather(1, ids) if wiring.dense else weights
        hidden = network.activation(torch.cat([up(x, ids) for up in ups], -1))
        expected = (down(hidden, ids) * weights[..., None]).sum(1).flatten()
        expected += given[wiring.base].flatten() if wiring.base else 0
        try:
            result = evaluate(root, given | {mixture.ids: ids.view(example_shape(mixture.ids))})
        except (IndexError, RuntimeError):  # plumbing that needs other choices than these is not a plain mixture
            return False
        if not same(result.flatten(), expected, 1e-6):
            return False
    return True
