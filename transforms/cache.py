"""Gives attention and recurrences a paged cache, and folds the work before it into the cache append."""

import functools
import itertools
import math
import operator

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import cross_attention
from autodeploy.custom_ops.recurrent import conv_state_shape, recurrence_state_shape
from autodeploy.custom_ops.step import STATE_LINE
from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.encoders import cache_encoder, cross_layers, encoder_inputs
from autodeploy.transforms.graph import (
    Builder,
    args_of,
    arguments,
    aten,
    calls,
    is_static,
    module_of,
    placeholders,
    shape,
    substitute,
    val,
)
from autodeploy.transforms.latents import latent_operands
from autodeploy.transforms.pattern import Pattern, capture, op, reshapes
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, code_line, record_match, require, rewrite

_WITH_STATE = {ops.causal_conv: ops.cached_conv, ops.recurrence: ops.cached_recurrence}


def _state_size(node: Node) -> int:
    args = arguments(node)
    if node.target is ops.causal_conv:
        sizes: tuple[int, ...] = conv_state_shape(shape(args["weight"]))
    else:
        sizes = recurrence_state_shape(shape(args["k"]), shape(args["v"]))
    return -(-math.prod(sizes) // STATE_LINE) * STATE_LINE


def _stored(attention: Node) -> tuple[object, ...]:
    """Layers that attend to the same keys and values share one cache, to which each appends the same."""
    args = arguments(attention)
    if attention.target is ops.select_keys:
        return (args["k"],)
    return args["k"], args["v"], args["window"], latent_operands(attention) is None


def _layer_cache(attention: Node) -> ops.LayerCache:
    args = arguments(attention)
    if attention.target is ops.select_keys:
        return ops.LayerCache(1, shape(args["k"])[3], 0, None)
    latents = latent_operands(attention)
    if args["indices"] is not None and not latents:
        raise UnsupportedModelError(
            f"Cannot compile this model: {module_of(attention)} chooses its keys, which is supported only for latents."
        )
    _, _, heads, key_size = shape(latents[3] if latents else args["k"])
    return ops.LayerCache(heads, key_size, shape(args["v"])[3], args["window"])


def _layout(gm: GraphModule, attentions: list[Node], recurrences: list[Node], lengths: list[Node]) -> ops.CacheLayout:
    crossing = calls(gm, cross_attention)
    if not attentions and not recurrences:
        raise UnsupportedModelError("Cannot compile this model: no attention was recognised in it.")
    if encoder_inputs(gm) and not (attentions and crossing):
        raise UnsupportedModelError("Cannot compile this model: its decoder must attend to itself and to its encoder.")
    if crossing and lengths:
        raise UnsupportedModelError("Cannot compile this model: it has an encoder, and RoPE that follows the length.")
    operands = (x for node in attentions + crossing for name, x in arguments(node).items() if name in ("q", "k", "v"))
    dtypes = {val(x).dtype for x in operands} or {torch.float32}
    if len(dtypes) > 1:
        raise UnsupportedModelError(f"Cannot compile this model: its attention mixes {sorted(map(str, dtypes))}.")
    switches = {args_of(node)[1:] for node in lengths} or {()}
    if len(switches) > 1:
        raise UnsupportedModelError("Cannot compile this model: its layers change their RoPE at different lengths.")
    states = tuple(map(_state_size, recurrences))
    return ops.CacheLayout((*map(_layer_cache, attentions), *cross_layers(gm)), dtypes.pop(), states, *switches.pop())


@graph_pass
def insert_cache(gm: GraphModule) -> Report:
    """Replace each op that mixes tokens by its form with a cache, in a graph that `prove_tokenwise` accepts.

    The graph gains the inputs `step` and `caches`, and `gm.meta["cache_layout"]` describes the caches.
    """
    attentions, recurrences = calls(gm, ops.attention, ops.select_keys), calls(gm, *_WITH_STATE)
    lengths = calls(gm, ops.sequence_lengths)
    owners = {_stored(node): node for node in attentions}
    layout = gm.meta["cache_layout"] = _layout(gm, list(owners.values()), recurrences, lengths)
    numbers = {stored: index for index, stored in enumerate(owners)}
    indices = {node: numbers[_stored(node)] for node in attentions}
    offsets = dict(zip(recurrences, itertools.accumulate(layout.states, initial=0), strict=False))
    with gm.graph.inserting_before(placeholders(gm.graph)[-1].next):
        step, stores = gm.graph.placeholder("step"), gm.graph.placeholder("caches")

    report = Report()
    for node in sorted(attentions + recurrences + lengths):
        emit, before = Builder(node), [code_line(node)]
        store = functools.partial(emit.with_value, None, operator.getitem, stores)
        if node in offsets:
            call = (_WITH_STATE[node.target], *arguments(node).values(), store(-1), step, offsets[node])
        elif node in lengths:
            call = (ops.cached_lengths, node.args[0], step, len(layout.windows))
        elif node.target is ops.select_keys:
            call = (ops.paged_select_keys, *node.args, store(2 * indices[node]), step, layout.places[indices[node]][0])
        else:
            index = indices[node]
            cache = (store(2 * index), store(2 * index + 1), step, layout.places[index][0])
            q, k, v, scale, _, window, softcap, sinks, _, chunk, slopes, chosen, bias = arguments(node).values()
            call = (ops.paged_attention, q, k, v, *cache, scale, window, softcap, sinks)
            call += (None, None, False, None, None, 0.0, chunk, slopes, bias) if chunk or slopes or bias else ()
            call = (
                (ops.latent_attention, *latents, *cache, scale, sinks, chosen)
                if (latents := latent_operands(node))
                else call
            )
        substitute(node, cached := emit.with_value(val(node), *call))
        report.matches.append(record_match(cached, before, emit.made))
    if encoder_inputs(gm):
        report.matches += cache_encoder(gm, step, stores)
    return report


@graph_pass
def fuse_rope_append(gm: GraphModule) -> Report:
    """Rotate queries and keys on their way into the cache. Needs `tabulate_positions`."""
    position_ids = placeholders(gm.graph)[1]

    def rotated(name: str) -> Pattern:
        return op(ops.rope, capture(name), capture("cos"), capture("sin"), capture("interleaved"))

    def table_of(values: Node) -> Node:
        lookup = values.all_input_nodes[0] if values.target is aten.reshape.default else values
        by_position = lookup.target is aten.embedding.default and lookup.args[1] is position_ids
        require(by_position and is_static(lookup.args[0]), "its angles are not a table of the position")
        require(shape(values)[-3:-1] == (shape(position_ids)[1], 1), "its angles differ between heads")
        return lookup.all_input_nodes[0]

    def replace(match: Match) -> Node:
        tables = {"cos_table": table_of(match["cos"]), "sin_table": table_of(match["sin"])}
        return match.emit.amend(match.root, q=match["q"], k=match["k"], interleaved=match["interleaved"], **tables)

    return rewrite(gm, op(ops.paged_attention, rotated("q"), rotated("k"), ..., cos_table=None, q_norm=None), replace)


@graph_pass
def fuse_qk_norm(gm: GraphModule) -> Report:
    """Normalise each head of the queries and keys on their way into the cache."""

    def normed(name: str) -> Pattern:
        weight = capture(f"{name}_norm", where=lambda node: node is not None and is_static(node))
        return reshapes(op(ops.rms_norm, capture(name), weight, capture("norm_eps"), ...))

    def replace(match: Match) -> Node | None:
        operands = {name: arguments(match.root)[name] for name in "qk"}
        if any(shape(match[name])[-1] != shape(operand)[-1] for name, operand in operands.items()):
            return None  # a norm over all heads together
        raw = {name: match.emit.reshape(match[name], shape(operand)) for name, operand in operands.items()}
        return match.emit.amend(match.root, **match.captures | raw)

    return rewrite(gm, op(ops.paged_attention, normed("q"), normed("k"), ..., q_norm=None), replace)
