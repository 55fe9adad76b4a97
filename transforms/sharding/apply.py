"""Turns a graph with a plan into one rank's graph."""

import copy
import math
import warnings
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import collectives
from autodeploy.errors import OptionError
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import RESHAPE, SLICE, Builder, arguments, aten, is_op, shape, val
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import code_line, record_match
from autodeploy.transforms.sharding.plan import Cut, Part, Plan, fingerprint
from autodeploy.transforms.sharding.rules import extent
from autodeploy.validation import integer


def copy_graph(gm: GraphModule) -> GraphModule:
    """A graph to edit apart from `gm`. They share their weights."""
    kind = _LazyGraphModule if isinstance(gm, _LazyGraphModule) else GraphModule
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from torch's own spec of the inputs
        twin = kind(gm, copy.deepcopy(gm.graph))
    twin.meta = dict(gm.meta)
    return twin


@graph_pass
def apply_sharding(gm: GraphModule, *, rank: int) -> Report:
    """Follow the plan for one rank. No other pass may have changed the graph since the plan was made.

    A match is a collective.
    """
    plan: Plan | None = gm.meta.get("sharding")
    if plan is None:
        raise OptionError("This graph has no sharding plan. Run shard_tp, shard_ep or shard_bmm first.")
    rank = integer("rank", rank, 0, plan.world_size - 1)
    nodes, report = {node.name: node for node in gm.graph.nodes}, Report()
    if plan.graph != fingerprint(gm):
        raise OptionError(
            "The graph has changed since its sharding was planned. Run other passes before or after both."
        )
    del gm.meta["sharding"]
    for name in nodes.keys() - plan.cuts.keys():
        nodes[name].meta["whole"] = True  # so are all its inputs. A node that a later pass makes is not known to be.
    for name in [name for name in nodes if name in plan.cuts]:
        node, cut = nodes[name], plan.cuts[name]
        local, before = _Rank(node, cut, rank), [code_line(node)]
        nodes[name] = local.result({nodes[x]: parts for x, parts in cut.parts.items()})
        node.replace_all_uses_with(nodes[name])
        gm.graph.erase_node(node)
        if cut.collective or cut.copies:
            report.matches.append(record_match(nodes[name], before, local.emit.made))
    return report


class _Rank:
    """Emits one rank's version of one node."""

    def __init__(self, node: Node, cut: Cut, rank: int) -> None:
        self._node, self._cut, self._rank, self.emit = node, cut, rank, Builder(node)

    def result(self, parts: dict[Node, list[Part]]) -> Node:
        node, cut, emit = self._node, self._cut, self.emit
        local: dict[Node, Node] = {}
        for x, own in parts.items():
            for part in own:
                local[x] = self._take(local.get(x, x), part)
        args: Any = dict(map_arg(arguments(node), lambda x: local.get(x, x)))  # type: ignore[arg-type]
        for name in ("bias", "down_bias"):
            if cut.adds_bias and args.get(name) is not None:
                args[name] = self._once(args[name])
        result = self._compute(args, parts)
        if cut.collective == "all_gather":
            return emit(collectives.all_gather, result, cut.axis, list(cut.sizes))
        return emit(collectives.all_reduce, result) if cut.collective else result

    def _compute(self, args: dict[str, Any], parts: dict[Node, list[Part]]) -> Node:
        node, cut, emit = self._node, self._cut, self.emit
        if cut.picks:
            return args["self"]
        if is_op(node, aten.embedding):
            ((rows,),) = parts.values()
            firsts = Part(0, tuple(((spans[0][0], spans[0][0] + 1),) for spans in rows.spans), True)
            first = self._take(self._count_to(rows.spans[-1][-1][1]), firsts)
            return emit(collectives.embed_part, args["weight"], args["indices"], first)
        if cut.copies:
            return self._norm_across_ranks(**args)
        if is_op(node, RESHAPE, aten.expand) and cut.axis is not None and isinstance(shape(node)[cut.axis], int):
            name = "shape" if is_op(node, RESHAPE) else "size"
            args[name] = [*args[name][: cut.axis], cut.sizes[self._rank], *args[name][cut.axis + 1 :]]
        if is_op(node, ops.moe) and shape(args["up"])[0] < (count := shape(arguments(node)["up"])[0]):
            args["experts"] = self._renumber(args["experts"], parts[arguments(node)["up"]][0], count)
        keywords = {x.name: args.pop(x.name) for x in node.target._schema.arguments if x.kwarg_only}  # type: ignore
        return emit(node.target, *args.values(), **{name: keywords[name] for name in node.kwargs if name in keywords})

    def _take(self, x: Node, part: Part) -> Node:
        if part.static:
            table = [number for rank, spans in enumerate(part.spans) for span in spans for number in (rank, *span)]
            return self.emit(collectives.rank_part, x, part.axis, table, self._rank)
        axis, sizes = part.axis, shape(x)
        if not isinstance(sizes[axis], int):
            count = extent(x, axis)
            apart = self.emit.reshape(x, (*sizes[:axis], sizes[axis] / count, count, *sizes[axis + 1 :]))
            own = self._take(apart, part._replace(axis=axis + 1))
            return self.emit.reshape(own, (*sizes[:axis], math.prod(shape(own)[axis : axis + 2]), *sizes[axis + 1 :]))
        pieces = [self.emit(SLICE, x, part.axis, start, end, 1) for start, end in part.spans[self._rank]]
        return pieces[0] if len(pieces) == 1 else self.emit(aten.cat.default, pieces, part.axis)

    def _count_to(self, end: int) -> Node:
        return self.emit(aten.arange.default, end, device=val(self._node).device)

    def _once(self, bias: Node) -> Node:
        """The bias, or zeros on a rank that must not add it."""
        size = shape(bias)[0]
        both = self.emit(aten.cat.default, [bias, self.emit(aten.zeros_like.default, bias)])
        spans = tuple(((0, size) if adds else (size, 2 * size),) for adds in self._cut.adds_bias)
        return self._take(both, Part(0, spans, True))

    def _renumber(self, experts: Node, own: Part, count: int) -> Node:
        """This rank's numbers for the chosen experts: -1 for those of other ranks."""
        numbers = self.emit(aten.constant_pad_nd.default, self._count_to(own.size(self._rank)), [count, count], -1)
        windows = tuple(((count - spans[0][0], 2 * count - spans[0][0]),) for spans in own.spans)
        table = self._take(numbers, Part(0, windows, True))
        return self.emit(collectives.own_experts, self.emit.cast(experts, torch.int64), table)

    def _norm_across_ranks(self, x: Node, weight: Node | None, eps: float, round_first: bool) -> Node:
        emit, dtype = self.emit, val(x).dtype
        wide = emit.cast(x, torch.promote_types(dtype, torch.float32))
        squares = emit(aten.sum.dim_IntList, emit(aten.square.default, wide), [-1], True)
        share = emit(aten.div.Tensor, squares, shape(self._node)[-1] * self._cut.copies[self._rank])
        scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, emit(collectives.all_reduce, share), eps))
        normed = emit(aten.mul.Tensor, wide, scale)
        if weight is not None:
            normed = emit(aten.mul.Tensor, emit.cast(normed, dtype) if round_first else normed, weight)
        return emit.cast(normed, dtype)
