"""The proof that, outside attention and recurrences, each token is computed from that token alone.

Only then may many sequences share one flat batch. The proof follows the token axis through the graph, with a rule
for each kind of op. An op with no rule is refused.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import cross
from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.encoders import counts_of, encoder_inputs
from autodeploy.transforms.graph import (
    PERMUTE,
    RESHAPE,
    arguments,
    aten,
    calls,
    dynamic_axes,
    is_op,
    is_pointwise,
    is_static,
    is_tensor,
    module_of,
    op_name,
    placeholders,
    shape,
    val,
    writes,
)
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Miss, require


class Place(NamedTuple):
    """Index i along `axis` belongs to token `i // run % tokens`."""

    axis: int
    run: int = 1


_UNIFORM = (aten.zeros, aten.ones, aten.full, aten.empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
_BROADCASTING = (
    *(aten.expand, aten.expand_as, aten.copy, aten.fill, aten.zero, aten.clone, aten.contiguous, aten.real, aten.imag),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.complex, aten.polar, aten.softplus),
    *(aten.floor_divide, aten.log_sigmoid, aten.rsub, aten.__and__, aten.__or__, aten.square, aten._to_copy),
)
_ALONG_DIM = (  # the output keeps the input's axes, and only `dim` is read across
    *(aten.slice, aten.slice_scatter, aten.cat, aten.narrow, aten.softmax, aten._softmax, aten.log_softmax, aten.glu),
    *(aten.cumsum, aten.cumprod, aten.topk, aten.sort, aten.argsort, aten.gather, aten.scatter, aten.scatter_add),
    *(aten.flip, aten.roll, aten.take_along_dim),
)
_REDUCING = (
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.var),
    *(aten.std, aten.var_mean, aten.any, aten.all, aten.logsumexp, aten.linalg_vector_norm, aten.linalg_norm),
    *(aten.norm, aten.select),
)
_ON_LAST_AXIS = (  # leading axes pass through
    *(aten.linear, aten.view_as_complex, ops.rms_norm, ops.add_rms_norm, ops.activate, ops.fused_linear, ops.route),
)
_ON_ROWS = (ops.moe, ops.expert_linear)
_CAUSAL = (ops.attention, ops.select_keys, ops.sequence_lengths, ops.causal_conv, ops.recurrence)


@graph_pass
def prove_tokenwise(gm: GraphModule) -> Report:
    """Raise `UnsupportedModelError`, naming the module and op, unless only ops with a cache mix tokens."""
    token_places(gm)
    return Report()


def token_places(gm: GraphModule) -> dict[Node, Place]:
    """Where the tokens are in each value that has them. The graph's tensor inputs are (1, tokens).

    An encoder has tokens of its own, which meet the decoder's only in cross-attention. Each of a batch of features
    counts as one token.
    """
    encoding = encoder_inputs(gm)
    for node in calls(gm, ops.attention):  # before its mask, whose ops would say less
        if not arguments(node)["causal"] or arguments(node)["mask"] is not None:
            why = node.meta.get("unsettled")
            raise _refusal(
                node, f"is not supported: {why}" if why else "is not plain causal or sliding-window attention"
            )
    for node in calls(gm, ops.head_major_attention):
        if arguments(node)["indices"] is not None:
            raise _refusal(node, "chooses its keys in a way that is not recognised")
        if arguments(node)["bias"] is not None:
            raise _refusal(node, "has a position bias that is not recognised")
    inputs = [node for node in placeholders(gm.graph) if is_tensor(node)]
    tokens = shape(inputs[0])[1]
    places = dict.fromkeys(inputs, Place(1)) | {node: Place(dynamic_axes(node)[0]) for node in encoding}
    encoder_tokens = counts_of(encoding[0]) if encoding else set()
    for node in gm.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or node.target == "_guards_fn":  # export's input checks
            continue
        try:
            require(not writes(node), "keeps state between calls, by writing to an input or a buffer")
            own = _side(node, tokens, encoder_tokens) if encoding else tokens
            if not is_static(node) and (place := _place(node, places, own)):
                places[node] = place
        except Miss as miss:
            raise _refusal(node, str(miss)) from None
    return places


def _side(node: Node, tokens: Any, encoder_tokens: set[Any]) -> Any:
    """The number of the decoder's tokens or of the encoder's, whichever the node works on."""
    read = [node.args[0]] if is_op(node, cross.cross_attention) else node.all_input_nodes
    counts = {count for x in (node, *read) if is_tensor(x) for count in counts_of(x)}  # type: ignore[arg-type]
    require(len(counts) < 2, "relates the decoder's tokens to the encoder's, outside any attention that was recognised")
    if counts != encoder_tokens:
        return tokens
    require(not is_op(node, *_CAUSAL), "looks only backwards, which is not supported in an encoder")
    return counts.pop()


def _refusal(node: Node, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot compile this model: `{op_name(node)}` in {module_of(node) or 'its forward'} {reason}. "
        "Requests share one batch, so its output would depend on other requests or on how a prompt is split."
    )


def _place(node: Node, places: dict[Node, Place], tokens: Any) -> Place | None:
    if isinstance(val(node), torch.SymInt):
        return None  # a size is harmless until something other than a shape uses it
    if node.target is operator.getitem:
        return places.get(node.all_input_nodes[0])
    require(hasattr(node.target, "_schema") and val(node) is not None, "is not known to treat each token alone")
    require(torch.Tag.nondeterministic_seeded not in node.target.tags, "draws random numbers")  # type: ignore[union-attr]
    args = arguments(node)
    for name, value in args.items():
        sized = any(isinstance(x, Node) and not is_tensor(x) for x in (value if isinstance(value, list) else [value]))
        require(not sized or name in ("size", "shape"), "uses the sequence length or an index, not `position_ids`")

    result = val(node)[0] if isinstance(val(node), list | tuple) else val(node)
    axes = [
        axis
        for axis, size in enumerate(result.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]
    require(len(axes) < 2, "relates tokens to other tokens, outside any attention that was recognised")
    carriers = {parent: places[parent] for parent in node.all_input_nodes if parent in places}
    if is_op(node, *_UNIFORM) or (is_op(node, aten.expand) and not carriers):
        carriers = {}
        if not axes:
            return None
        require(result.shape[axes[0]].node.expr == tokens, "has a size that is not the number of tokens")
        return Place(axes[0])
    if not carriers and not axes:
        return None
    require(carriers and axes, "mixes tokens")
    results = {_follow(node, args, parent, place, result.ndim, tokens) for parent, place in carriers.items()}
    require(len(results) == 1 and next(iter(results)).axis == axes[0], "mixes tokens")
    return results.pop()


def _follow(node: Node, args: dict[str, Any], x: Node, place: Place, out_rank: int, tokens: Any) -> Place:
    """Where the tokens of the input `x` are in the output."""
    axis, rank = place.axis, val(x).ndim
    first = x is next(iter(args.values()))

    def spares(dims: int | Sequence[int] | None, of_rank: int = rank) -> list[int]:
        listed = [dim % of_rank for dim in ([dims] if isinstance(dims, int) else dims or range(of_rank))]
        require(axis not in listed, "mixes tokens")
        return listed

    if is_op(node, ops.attention, ops.select_keys, ops.sequence_lengths):
        require(place == Place(1) and shape(x)[:2] == (1, tokens), "does not attend along the tokens")
    elif is_op(node, cross.cross_attention, cross.running_count):
        require(axis == 1 and shape(x)[0] == 1 and (place.run == 1 or not first), "does not attend along the tokens")
        return Place(1)
    elif is_op(node, cross.encoder_attention):
        own = dynamic_axes(placeholders(node.graph)[2])[0]  # texts lie end to end, and features side by side
        require(
            place == Place(own) and shape(x)[: own + 1] == (1, tokens)[-own - 1 :], "does not attend within an input"
        )
    elif is_op(node, aten.conv1d) and axis == 0 and rank == 3:
        require(first, "mixes tokens")
    elif is_op(node, ops.causal_conv, ops.recurrence):
        require(not any(x is args.get(name) for name in ("weight", "bias", "rates")), "mixes tokens")
        require(place == Place(1) and shape(x)[:2] == (1, tokens), "does not run along the tokens")
    elif is_op(node, ops.rope):
        spares(-1)
        axis += out_rank - rank
    elif is_pointwise(node) or is_op(node, *_BROADCASTING, aten.max.other, aten.min.other):
        axis += out_rank - rank
    elif is_op(node, RESHAPE):
        return _follow_reshape(node, x, place, tokens)
    elif is_op(node, PERMUTE):
        axis = list(args["dims"]).index(axis)
    elif is_op(node, aten.gather) and is_static(args["self"]):  # a look-up; along any other axis it reads row i
        require(args["dim"] % rank == axis, "uses the sequence length or an index, not `position_ids`")
    elif is_op(node, *_ALONG_DIM):
        spares(args.get("dim", args.get("dims")))
    elif is_op(node, *_REDUCING):
        reduced = spares(args.get("dim"))
        axis -= sum(dim < axis for dim in reduced) if out_rank < rank else 0
    elif is_op(node, aten.select_scatter):
        axis += not first and args["dim"] % out_rank <= axis
        require(axis != args["dim"] % out_rank, "mixes tokens")
    elif is_op(node, aten.stack):
        axis += args["dim"] % out_rank <= axis
    elif is_op(node, aten.repeat_interleave.self_int) and args["dim"] is not None:
        return Place(axis, place.run * args["repeats"]) if args["dim"] % rank == axis else place
    elif is_op(node, aten.repeat):
        axis += out_rank - rank  # whole copies of the axis keep `i // run % tokens`
    elif is_op(node, aten.layer_norm, aten.rms_norm):
        require(first, "mixes tokens")
        spares(list(range(-len(args["normalized_shape"]), 0)))
    elif is_op(node, *_ON_LAST_AXIS):
        require(first or x is args.get("residual"), "mixes tokens")
        spares(-1)
    elif is_op(node, *_ON_ROWS):
        require(
            axis == 0 and any(x is args.get(name) for name in ("x", "experts", "weights", "residual")), "mixes tokens"
        )
    elif is_op(node, aten.one_hot, aten.view_as_real) or (is_op(node, aten.embedding) and not first):
        pass
    elif is_op(node, aten.constant_pad_nd, aten.pad):
        spares(list(range(-len(args["pad"]) // 2, 0)))
    elif is_op(node, aten.index_select) and first:
        spares(args["dim"])
    elif is_op(node, aten.index_select):
        axis = args["dim"] % out_rank
    elif is_op(node, aten.index) and first and [val(i).ndim for i in args["indices"] if i] == [1]:
        require(is_static(args["indices"][-1]), "mixes tokens")
        spares(len(args["indices"]) - 1)
    elif is_op(node, aten.index) and len(args["indices"]) == 1:
        require(not first and val(x).dtype != torch.bool, "mixes tokens")
    elif is_op(node, aten.matmul, aten.bmm, aten.mm) and min(val(operand).ndim for operand in args.values()) >= 2:
        for operand, contracted in zip(args.values(), (-1, -2), strict=True):
            if operand is x:
                spares(contracted)
        axis += out_rank - rank
    else:
        raise Miss("is not known to treat each token alone")
    return Place(axis, place.run)


def _follow_reshape(node: Node, x: Node, place: Place, tokens: Any) -> Place:
    """A reshape keeps the distance, in elements, from one token to the next."""
    (axis,) = dynamic_axes(node)
    distance = place.run * math.prod(shape(x)[place.axis + 1 :])
    run, remainder = divmod(distance, math.prod(shape(node)[axis + 1 :]))
    per_token = shape(node)[axis] / tokens
    require(not remainder and per_token.is_Integer and int(per_token) % run == 0, "mixes tokens")
    return Place(axis, run)
