"""The graph of an encoder-decoder model: its two kinds of tokens, its three kinds of attention, and their caches.

Its inputs are the decoder's `input_ids` and `position_ids`, then `encoder_input`. That is (1, tokens) ids, followed by
their `encoder_positions`, or else a batch of features whose results the decoder reads as one sequence.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import cross
from autodeploy.custom_ops.cross import CROSS, SPAN_TOKENS
from autodeploy.transforms.buckets import Buckets
from autodeploy.transforms.graph import (
    Builder,
    arguments,
    aten,
    calls,
    is_op,
    is_tensor,
    placeholders,
    shape,
    source,
    substitute,
    val,
)
from autodeploy.transforms.masks import HIDDEN, Causality, Term
from autodeploy.transforms.pattern import op
from autodeploy.transforms.report import Report, Site
from autodeploy.transforms.rewrite import Match, code_line, record_match, require, rewrite

_UNKNOWN_PAIR = "it is neither within one sequence nor from the decoder to the encoder"
_UNKNOWN_MASK = "its mask or bias is no window, and no look-up by distance"


def encoder_inputs(gm: GraphModule) -> list[Node]:
    """Empty for a model with no encoder."""
    return [node for node in placeholders(gm.graph) if node.name in ("encoder_input", "encoder_positions")]


def counts_of(node: Node) -> set[Any]:
    """The symbols in a tensor's shape: the decoder's token count, the encoder's, or its number of inputs."""
    return {symbol for size in shape(node) if not isinstance(size, int) for symbol in size.free_symbols}


def _addends(node: Node) -> Iterator[Node]:
    if is_op(node, aten.add.Tensor) and arguments(node)["alpha"] == 1 and all(map(is_tensor, node.args)):
        for x in node.args:
            yield from _addends(x)  # type: ignore[arg-type]
    elif is_op(node, aten.expand) and val(source(node)).ndim == val(node).ndim:
        yield from _addends(source(node))
    else:
        yield node


def _two_sided_window(causality: Causality, masks: list[Node], q: Node) -> int | None:
    tables: Any = [causality.by_offset(mask, q, (-2, -1)) for mask in masks]
    require(all(table is not None for table in tables), _UNKNOWN_MASK)
    bias: Any = sum(table.double() for table in tables)
    window, reach = (int((bias == 0).sum()) + 1) // 2, len(bias) // 2
    inside = torch.arange(-reach, reach + 1).abs() < window
    require(window and torch.equal(bias == 0, inside) and (bias[~inside] <= HIDDEN).all(), _UNKNOWN_MASK)
    return window


def settle_attention(gm: GraphModule, causality: Causality) -> Report:
    """Make each `attention` that is not plainly causal an encoder's, a decoder's with a bias, or cross-attention."""
    ids, positions = placeholders(gm.graph)[:2]
    decoding, buckets = counts_of(ids), Buckets(causality)

    def replace(match: Match) -> Node | None:
        args, emit = arguments(match.root), match.emit
        q, k, v, scale, softcap, mask = (args[name] for name in ("q", "k", "v", "scale", "softcap", "mask"))
        if args["causal"]:
            return None
        require(mask is None or val(mask).is_floating_point(), _UNKNOWN_MASK)
        addends = list(_addends(mask)) if mask else []
        biases = [x for x in addends if buckets.of(x, q)]
        masks = [x for x in addends if x not in biases]
        require(len(biases) < 2, _UNKNOWN_MASK)
        options = causality.options([Term("add", x, 1.0) for x in masks], (-2, -1), q, k)
        sees_all = options == {"causal": False}
        if counts_of(q) != counts_of(k):
            require(counts_of(q) == decoding and not decoding & counts_of(k), _UNKNOWN_PAIR)
            require(sees_all and not biases, "it masks or biases the encoder's keys")
            return emit(cross.cross_attention, q, k, v, scale, softcap)
        if counts_of(q) == decoding:
            require(options and options["causal"], "its mask is not seen to be causal")
            bias = buckets.distance_bias(emit, biases[0], q, positions) if biases else None
            return emit.amend(match.root, **options or {}, mask=None, distance_bias=bias)
        window = None if sees_all else _two_sided_window(causality, masks, q)
        bias = buckets.offset_bias(emit, biases[0], q) if biases else None
        return emit(cross.encoder_attention, q, k, v, scale, window, softcap, bias)

    report = rewrite(gm, op(ops.attention, ...), replace)
    reasons = {site.node: site.reason for site in report.misses}
    for node in calls(gm, ops.attention):
        node.meta["unsettled"] = reasons.get(node.name)
    return report


def cross_layers(gm: GraphModule) -> list[ops.LayerCache]:
    operands = ((shape(node.args[1]), shape(node.args[2])) for node in calls(gm, cross.cross_attention))  # type: ignore[arg-type]
    return [ops.LayerCache(k[2], k[3], v[3], CROSS) for k, v in operands]


def cache_encoder(gm: GraphModule, step: Node, stores: Node) -> list[Site]:
    """Pass the encoder's results through the last layers of the cache. The graph gains `spans` and `slots`."""
    layout, nodes, sites = gm.meta["cache_layout"], calls(gm, cross.cross_attention), []
    with gm.graph.inserting_before(stores.next):
        spans, slots = gm.graph.placeholder("spans"), gm.graph.placeholder("slots")
    for node in calls(gm, cross.encoder_attention) if len(encoder_inputs(gm)) > 1 else ():
        node.args, node.kwargs = tuple((arguments(node) | {"spans": spans}).values()), {}
    for index, node in enumerate(nodes, len(layout.layers) - len(nodes)):
        emit, before, group = Builder(node), [code_line(node)], layout.places[index][0]
        store = functools.partial(emit.with_value, None, operator.getitem, stores)
        q, k, v, *options = arguments(node).values()
        line = group - layout.windows.index(CROSS)
        emit.with_value(None, cross.store_keys, k, v, store(2 * index), store(2 * index + 1), slots, line)
        cache = (store(2 * index), store(2 * index + 1), step, group)
        substitute(node, cached := emit.with_value(val(node), cross.paged_cross_attention, q, *cache, *options))
        sites.append(record_match(cached, before, emit.made))
    return sites


def for_one_pair(gm: GraphModule, inputs: Sequence[Tensor]) -> list[Any]:
    """The further inputs with which a cached graph computes one whole sequence, for one input of the encoder."""
    layout, device = gm.meta["cache_layout"], inputs[0].device
    count = shape(source(calls(gm, cross.store_keys)[0]))[1]
    length = int(count.subs(dict.fromkeys(count.free_symbols, inputs[2].shape[len(inputs) > 3])))
    step, _ = layout.for_one_sequence(inputs[0].shape[1], device)
    table, page_size = torch.nn.functional.pad(step.page_table, (0, 1)), max(length, inputs[0].shape[1])
    caches = layout.allocate(len(layout.windows) + layout.state_pages(inputs[0].shape[1]) + 1, page_size, device)
    groups = [group for group, window in enumerate(layout.windows) if window == CROSS]
    table[groups, 1, 1], table[groups, 1, 0] = table[groups, 1, 0], length
    slots = table[groups, 1, 1:2] * page_size + torch.arange(length, device=device)
    spans = [(first, min(first + SPAN_TOKENS, length), 0, length) for first in range(0, length, SPAN_TOKENS)]
    return [step._replace(page_table=table), caches, torch.tensor(spans, device=device), slots]
