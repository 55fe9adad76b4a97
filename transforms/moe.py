"""Recognises mixtures of experts: from an experts interface, or by structure."""

from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.transforms.activation import replace_activations
from autodeploy.transforms.dispatch import Network, find_wiring
from autodeploy.transforms.driver import graph_pass
from autodeploy.transforms.experts import stacked_parameters
from autodeploy.transforms.graph import ancestors, arguments, aten, calls, is_op, numel, shape, source, val
from autodeploy.transforms.mixture import CHOOSING, Mixture, find_mixture
from autodeploy.transforms.normalise import simplify
from autodeploy.transforms.pattern import Pattern, capture, casts, op
from autodeploy.transforms.report import Report
from autodeploy.transforms.rewrite import Match, require, rewrite
from autodeploy.transforms.scaled_inputs import match_scaled_inputs
from autodeploy.transforms.sorted_rows import unsort_rows


def _expert_chain() -> Pattern:
    experts = capture("experts")
    hidden = capture("hidden")
    down = capture("down", op(ops.expert_linear, hidden, experts, ...))
    return casts(op(aten.sum, op(aten.mul, casts(down), capture("weights")), [1]))


def _fuse_chain(match: Match) -> Node | None:
    hidden, experts, emit = match["hidden"], match["experts"], match.emit
    if not any(
        is_op(x, ops.expert_linear) for x in ancestors([hidden], lambda x: not is_op(x, ops.attention) and x > experts)
    ):
        return None  # experts around attention
    require(hidden.target is ops.activate, "its activation is not a known one")
    product, activation = hidden.args
    require(product.target is ops.expert_linear and product.args[1] is experts, "its products use different experts")
    match.claim([hidden, product])
    up, down = arguments(product), arguments(match["down"])
    require(shape(match["weights"]) == (*shape(experts), 1), "its weights are not one per chosen expert")
    require(shape(up["x"]) == shape(match.root), "its output is not the shape of its input")
    weights = emit.reshape(match["weights"], shape(experts))
    out = emit(ops.moe, up["x"], experts, weights, up["weight"], down["weight"], activation, up["bias"], down["bias"])
    return emit.cast(out, val(match.root).dtype)


def _network(mixture: Mixture) -> Network:
    """The experts' layers, once they are known to be alike and as many as the router chooses among."""
    activations, ups = zip(*(expert.identify() for expert in mixture.experts), strict=True)
    require(len(set(activations)) == 1 and len(set(map(len, ups))) == 1, "its experts have different activations")
    down = [expert.down for expert in mixture.experts]
    owned = [
        tuple((p.weight.stored, p.weight.transposed, p.inputs_last, bias, columns) for p, bias, columns in (*up, last))
        for up, last in zip(ups, down, strict=True)
    ]
    repeated = len(owned) == mixture.k * len(distinct := list(dict.fromkeys(owned)))
    numbers = list(map(distinct.index, owned) if repeated else range(len(owned)))
    network = Network(activations[0], [list(layer) for layer in zip(*ups, strict=True)], down, numbers)
    for layer in map(network.once, (*network.ups, down)):
        kinds = {
            (shape(p.weight.stored), val(p.weight.stored).dtype, p.inputs_last, bias and shape(bias), columns)
            for p, bias, columns in layer
        }
        require(len(kinds) == 1, "its experts differ in size")
        product, bias, _ = layer[0]
        each = shape(product.weight.stored)[0] if product.is_stacked else 1
        require(not product.is_stacked or len(layer) == 1, "its experts come in several stacks")
        count = each * len(layer)
        require(count == mixture.count, f"its router chooses among {mixture.count} experts, but it has {count}")
        require(
            bias is None or numel(bias) == each * product.sizes[0], "its bias is not one for each expert and output"
        )
    require(len({layer[0].bias is None for layer in network.ups}) == 1, "only one of its gate and up has a bias")
    require(network.ups[0][0].product.sizes[1] == mixture.width, "its output is not the shape of its input")
    hidden = network.activation.width(sum(len(layer[0].columns) for layer in network.ups))
    require(hidden == down[0].product.sizes[1], "its products do not fit together")
    return network


def _fuse_mixture(match: Match, mixture: Mixture) -> Node:
    root, emit, tokens = match.root, match.emit, mixture.tokens
    match.claim(node for node in mixture.results if node < root)
    scores, axis = source(mixture.choice), arguments(mixture.choice)["dim"]
    require(axis % val(scores).ndim == val(scores).ndim - 1, "its top-k is not over the last axis")
    network = _network(mixture)
    (x, weights, dense, base), nodes = find_wiring(root, mixture, network)
    match.claim(node for expert in mixture.experts for node in (*expert.inputs, *expert.activation))
    match.require_precision(val(x).dtype)
    match.look_through(nodes)

    experts = emit.reshape(mixture.ids, (tokens, mixture.k))
    weights = emit.reshape(weights, (tokens, mixture.count if dense else mixture.k))
    weights = emit(aten.gather.default, weights, 1, experts) if dense else weights
    up, up_bias = stacked_parameters(emit, list(map(network.once, network.ups)), mixture.count)
    down, down_bias = stacked_parameters(emit, [network.once(network.down)], mixture.count)
    dtypes = {val(tensor).dtype for tensor in (x, up, down, up_bias, down_bias) if tensor}
    require(len(dtypes) == 1, "its experts mix dtypes")
    x = emit.reshape(x, (tokens, mixture.width))
    out = emit(ops.moe, x, experts, weights, up, down, str(network.activation), up_bias, down_bias)
    out = emit.reshape(out, shape(root))
    out = emit(aten.add.Tensor, emit.reshape(base, shape(root)), out) if base else out
    return emit.cast(out, val(root).dtype)


@graph_pass
def match_moe(gm: GraphModule) -> Report:
    """Replace each mixture of experts by `moe`. The router stays as the model wrote it."""
    report = Report()
    if calls(gm, ops.expert_linear):
        if (report := unsort_rows(gm)).matches:
            simplify(gm)
        replace_activations(gm)
        report += rewrite(gm, _expert_chain(), _fuse_chain)
    report += match_scaled_inputs(gm)
    mixtures = dict(filter(None, map(find_mixture, calls(gm, *CHOOSING))))
    last = capture("root", where=mixtures.__contains__)
    return report + rewrite(gm, last, lambda match: _fuse_mixture(match, mixtures[match.root]))
