"""Gives attention a paged cache, and folds the work before it into the cache append."""

import operator

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import Builder, arguments, aten, calls, is_static, placeholders, shape, substitute, val
from autodeploy.transforms.pattern import Pattern, capture, op, reshapes
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, code_line, record_match, require, rewrite


@graph_pass
def insert_cache(gm: GraphModule) -> Report:
    """Replace `attention` by `paged_attention`, in a graph that `prove_tokenwise` accepts.

    The graph gains the inputs `step` and `caches`, and `gm.meta["cache_layout"]` describes the caches.
    """
    nodes = calls(gm, ops.attention)
    if not nodes:
        raise UnsupportedModelError("Cannot compile this model: no attention was recognised in it.")
    layers = [arguments(node) for node in nodes]
    dtypes = {val(layer[name]).dtype for layer in layers for name in "qkv"}
    if len(dtypes) > 1:
        raise UnsupportedModelError(f"Cannot compile this model: its attention mixes {sorted(map(str, dtypes))}.")
    caches = tuple(ops.LayerCache(*shape(a["k"])[2:], shape(a["v"])[3], a["window"]) for a in layers)  # type: ignore
    layout = gm.meta["cache_layout"] = ops.CacheLayout(caches, dtypes.pop())
    with gm.graph.inserting_before(placeholders(gm.graph)[-1].next):
        step, stores = gm.graph.placeholder("step"), gm.graph.placeholder("caches")

    report = Report()
    for index, (node, (group, _)) in enumerate(zip(nodes, layout.places, strict=True)):
        emit, before = Builder(node), [code_line(node)]
        q, k, v, scale, _, window, softcap, sinks, _ = arguments(node).values()
        k_cache, v_cache = (emit.with_value(None, operator.getitem, stores, 2 * index + i) for i in (0, 1))
        operands = (q, k, v, k_cache, v_cache, step, group, scale, window, softcap, sinks)
        paged = emit.with_value(val(node), ops.paged_attention, *operands)
        substitute(node, paged)
        report.matches.append(record_match(paged, before, emit.made))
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
