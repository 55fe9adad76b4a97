"""Multi-head latent attention: keys and values that are a projection of one short vector for each token."""

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.graph import (
    LINEAR,
    SLICE,
    Builder,
    args_of,
    arguments,
    aten,
    is_op,
    is_static,
    shape,
    source,
)
from autodeploy.transforms.pattern import ANY, Pattern, capture, op, reshapes
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite


def _pattern() -> Pattern:
    product = op(LINEAR, capture("latent"), capture("weight", where=is_static), capture("bias"))
    expanded = capture("expanded", reshapes(capture("product", product)))
    keys, values = (capture(name, op(SLICE, expanded, 3, ANY, ANY, 1)) for name in ("keys", "values"))
    extra = op(aten.expand, capture("extra"), ANY) | capture("extra")
    return op(ops.attention, ANY, op(aten.cat, [keys, extra], 3), values, ...)


def _each_head(emit: Builder, x: Node, weights: Node) -> Node:
    """(1, tokens, heads, inputs) through (heads, inputs, outputs)."""
    out = emit(aten.bmm.default, emit.permute(emit.reshape(x, shape(x)[1:]), (1, 0, 2)), weights)
    return emit.with_rank(emit.permute(out, (1, 0, 2)), 4)


def _absorb(match: Match) -> Node | None:
    emit, args, extra = match.emit, arguments(match.root), match["extra"]
    batch, tokens, heads, width = shape(match["expanded"])
    size, own = shape(match["latent"])[-1], shape(match["keys"])[3]
    if batch != 1 or shape(extra)[:3] != (1, tokens, 1) or shape(match["weight"]) != (heads * width, size):
        return None
    require(match["bias"] is None, "its keys and values have a bias")
    require(shape(args["q"])[2] == heads, "its heads share keys")
    require(size < heads * width or args["indices"], "its latent is no smaller than its keys and values")
    require(_is_plain(match.root), "it has a window, a soft cap, a bias or a mask")

    weights = emit.reshape(match["weight"], (heads, width, size))
    to_keys, to_values = (emit(SLICE, weights, 1, *match[name].args[2:]) for name in ("keys", "values"))
    q = args["q"]
    split = is_op(q, aten.cat) and q.args[1] == 3 and [shape(x)[3] for x in source(q)] == [own, shape(extra)[3]]
    q_own, q_extra = source(q) if split else (emit(SLICE, q, 3, 0, own), emit(SLICE, q, 3, own))
    latent = emit.reshape(match["latent"], (1, tokens, 1, size))
    q, k = (emit(aten.cat.default, x, 3) for x in ([_each_head(emit, q_own, to_keys), q_extra], [latent, extra]))
    out = emit(ops.attention, *(args | {"q": q, "k": k, "v": latent}).values())
    return _each_head(emit, out, emit.permute(to_values, (0, 2, 1)))


def _is_plain(attention: Node) -> bool:
    args = arguments(attention)
    return args["causal"] and all(
        args[name] is None for name in ("window", "softcap", "mask", "slopes", "distance_bias")
    )


def latent_operands(attention: Node) -> list[Node] | None:
    """The first four arguments of `latent_attention`, if this attention's values are also the start of its keys."""
    q, k, v = args_of(attention)[:3]
    if not all(is_op(x, aten.cat) and x.args[1] == 3 and len(source(x)) == 2 for x in (q, k)):
        return None
    operands = [*source(q), *source(k)]
    fits = operands[2] is v and shape(operands[2])[2:] == (1, shape(operands[0])[3])
    return operands if fits and _is_plain(attention) else None


@graph_pass
def absorb_latents(gm: GraphModule) -> Report:
    """Attend to the latents themselves, by moving their projection onto the queries and the results.

    `insert_cache` then keeps one latent for each token, in place of every head's key and value.
    """
    return rewrite(gm, _pattern(), _absorb)
