"""Recognises rotary embeddings. A pattern finds products of a tensor's parts with tables; a probe tells the pairing."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    PERMUTE,
    RESHAPE,
    SLICE,
    ancestors,
    args_of,
    aten,
    inputs_of,
    is_op,
    is_tensor,
    numel,
    shape,
    source,
    val,
)
from autodeploy.transforms.pattern import Pattern, capture, casts, is_float_cast, op, reshapes, through
from autodeploy.transforms.probe import evaluate, random_like, same
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, Miss, require, rewrite

_REARRANGING = (
    *(SLICE, RESHAPE, PERMUTE, aten.select, aten.cat, aten.stack, aten.neg, aten.roll, aten.flip, aten.contiguous),
    *(aten.view_as_complex, aten.complex),
)


def _pattern() -> Pattern:
    def product(n: int) -> Pattern:
        table = through(lambda node: is_op(node, aten.neg), capture(f"table{n}", where=is_tensor))
        return op(aten.mul, capture(f"data{n}", where=is_tensor), table)

    def pair(n: int) -> Pattern:
        return casts(op((aten.add, aten.sub), product(n), product(n + 1)))

    joined = op((aten.cat, aten.stack), [pair(0), pair(2)], ...) | op(aten.view_as_real, product(0))
    partial = op(aten.cat, [pair(0), pair(2), capture("rest")], capture("axis"))
    return casts(reshapes(casts(capture("joined", joined)))) | pair(0) | partial


def _rotated_shape(match: Match) -> tuple[Any, ...]:
    """The shape with a head's features last. No node need have it: its reshapes may have merged with others."""
    if rest := match.get("rest"):
        *lead, last = shape(match.root)
        return (*lead, last - shape(rest)[-1]) if match["axis"] == len(lead) else ()
    if "joined" not in match.captures:
        return shape(match.root)
    *lead, last = shape(match["joined"])
    return (*lead, last) if is_op(match["joined"], aten.cat) or not lead else (*lead[:-1], lead[-1] * last)


def _rearranges(node: Node) -> bool:
    negates = is_op(node, aten.mul) and args_of(node)[1] == -1
    return is_op(node, *_REARRANGING) or is_float_cast(node) or negates


def _is_wider(x: Node, sizes: tuple[Any, ...]) -> bool:
    widths = (*shape(x)[-1:], sizes[-1])
    return shape(x)[:-1] == sizes[:-1] and all(isinstance(n, int) for n in widths) and widths[0] > widths[-1]


def _origin(data: list[Node], sizes: tuple[Any, ...]) -> tuple[Node, list[Node]] | None:
    """The nearest tensor that all of `data` rearrange, of shape `sizes` if any is, and the nodes in between."""
    upstream = ancestors(data, _rearranges)
    tensors = filter(is_tensor, {*upstream, *inputs_of(upstream), *data})
    for x in sorted(tensors, key=lambda x: (shape(x) == sizes, x), reverse=True):
        if not (numel(x) == math.prod(sizes) or _is_wider(x, sizes)) or not val(x).is_floating_point():
            continue
        between = ancestors(data, lambda node, x=x: node is not x and _rearranges(node))  # type: ignore[misc]
        if between and all(
            node is x or node in between or not is_tensor(node) for node in [*inputs_of(between), *data]
        ):
            return x, between
    return None


def _spread(table: torch.Tensor, width: int, interleaved: bool) -> torch.Tensor:
    """A table with an entry for each pair, as one with an entry for each feature."""
    if table.shape[-1] == width:
        return table
    return table.repeat_interleave(2, -1) if interleaved else torch.cat((table, table), -1)


def _deinterleave(x: torch.Tensor) -> torch.Tensor:
    return torch.cat((x[..., ::2], x[..., 1::2]), -1)


def _readings(
    tables: list[Node], values: dict[Node, torch.Tensor]
) -> Iterator[tuple[list[Node], torch.Tensor, torch.Tensor]]:
    """Each way to take `tables` as cos and sin."""
    if len(tables) == 1:
        yield tables, values[tables[0]].real, values[tables[0]].imag
    else:
        for cos, sin in itertools.permutations(tables):
            yield [cos, sin], values[cos], values[sin]


def _replace(match: Match) -> Node | None:
    data = [node for name, node in match.captures.items() if name.startswith("data")]
    tables = list(dict.fromkeys(node for name, node in match.captures.items() if name.startswith("table")))
    sizes = _rotated_shape(match)
    if len(tables) != (1 if val(tables[0]).is_complex() else 2) or not sizes or not (origin := _origin(data, sizes)):
        return None
    x, between = origin
    width, rank = sizes[-1], len(sizes)
    if not isinstance(width, int) or width % 2 or set(tables) & {x, *between}:
        return None
    match.claim(between)
    fitting = all(0 < val(t).ndim <= rank and shape(t)[-1] in (width, width // 2) for t in tables)
    fitting = fitting and all(a in (1, b) for a, b in zip(shape(tables[0])[-2::-1], sizes[-2::-1], strict=False))
    require(fitting and shape(tables[0]) == shape(tables[-1]), "its tables do not have an entry per feature or pair")

    generator = torch.Generator().manual_seed(0)
    values = {node: random_like(node, generator) for node in [x, *tables]}
    if rest := match.get("rest"):
        values.setdefault(rest, random_like(rest, generator))
    result = evaluate(match.root, values)
    x = match.emit(SLICE, x, rank - 1, 0, width, 1) if _is_wider(x, sizes) else match.emit.reshape(x, sizes)
    values[x] = evaluate(x, values)
    result = result[..., :width] if rest else result.reshape(values[x].shape)
    reason = "it mixes features with tables, but not as a rotation of pairs"
    for (nodes, cos, sin), pairing in itertools.product(_readings(tables, values), ("half", "interleaved", "regroup")):
        interleaved = pairing == "interleaved"
        start = _deinterleave(values[x]) if pairing == "regroup" else values[x]
        cos, sin = _spread(cos, width, interleaved), _spread(sin, width, interleaved)
        if same(ops.rope(start, cos, sin, interleaved), result):
            out = _emit_rope(match, x, nodes, pairing)
            return (
                match.emit(aten.cat.default, [out, rest], rank - 1)
                if rest
                else match.emit.reshape(out, shape(match.root))
            )
        if same(ops.rope(start, cos, -sin, interleaved), result):
            reason = "its sine has the wrong sign: it rotates the other way"
    raise Miss(reason)


def _emit_rope(match: Match, x: Node, tables: list[Node], pairing: str) -> Node:
    """`regroup` reads interleaved pairs and writes them as halves."""
    emit, width, dtype = match.emit, shape(x)[-1], val(match.root).dtype
    while is_float_cast(x) and val(source(x)).element_size() <= val(x).element_size() > dtype.itemsize:
        x = source(x)
    match.require_precision(min(val(x).dtype, dtype, key=lambda kind: kind.itemsize))
    x = emit.cast(x, torch.promote_types(val(x).dtype, dtype))
    if len(tables) == 1:
        tables = [emit(part, tables[0]) for part in (aten.real.default, aten.imag.default)]
    if shape(tables[0])[-1] != width and pairing == "interleaved":
        tables = [emit(aten.repeat_interleave.self_int, table, 2, -1) for table in tables]
    elif shape(tables[0])[-1] != width:
        tables = [emit(aten.cat.default, [table, table], -1) for table in tables]
    if pairing == "regroup":
        x = emit(aten.cat.default, [emit(SLICE, x, -1, first, width, 2) for first in (0, 1)], -1)
    return emit.cast(emit(ops.rope, x, *tables, pairing == "interleaved"), dtype)


def _absorb_casts(match: Match) -> Node | None:
    """The op computes in float32 anyway, so a widening before it and a narrowing after it can go."""
    if match.root is match["rope"] or val(match["x"]).dtype != val(match.root).dtype:
        return None
    return match.emit(ops.rope, match["x"], *match["rope"].args[1:])


def _absorb_remainder(match: Match) -> Node | None:
    """Partial rotation: the leading features are rotated, and the rest are put back behind them."""
    x, last = match["x"], val(match["x"]).ndim - 1
    if match["axis"] != last or shape(x) != shape(match.root) or shape(match["rope"].args[1])[-1] != match["cut"]:
        return None
    return match.emit(ops.rope, x, *match["rope"].args[1:])


@graph_pass
def match_rope(gm: GraphModule) -> Report:
    """Replace each rotary embedding by `rope`. A query and a key are one match each."""
    report = rewrite(gm, _pattern(), _replace)
    x, axis, cut = capture("x"), capture("axis"), capture("cut")
    rewrite(gm, casts(capture("rope", op(ops.rope, casts(x), ...))), _absorb_casts)
    rotated = capture("rope", op(ops.rope, op(SLICE, x, axis, 0, cut), ...))
    rewrite(gm, op(aten.cat, [rotated, op(SLICE, x, axis, cut, capture("end"))], axis), _absorb_remainder)
    return report
