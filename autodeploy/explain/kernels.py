"""What runs each op of a compiled model."""

from collections import Counter
from typing import NamedTuple

from torch.fx import Node

from autodeploy import custom_ops as ops
from autodeploy.compile.islands import find_islands
from autodeploy.compile.kernels import Kernels
from autodeploy.compile.lowering import LAYER_NORM, has_kernel
from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops.collectives import COLLECTIVES
from autodeploy.transforms.display.table import Row, Table
from autodeploy.transforms.graph import arguments, op_name, parameters
from autodeploy.transforms.repeats import fold_paths, group_alike
from autodeploy.transforms.snapshot import Snapshot

_FEATURES = {  # the argument that switches each on
    "bias": "bias",
    "up_bias": "bias",
    "norm_eps": "norm",
    "q_norm": "norm",
    "cos_table": "RoPE",
    "activation": "{}",
    "window": "window {}",
    "softcap": "soft cap",
    "sinks": "sinks",
    "residual": "residual",
}


class Choice(NamedTuple):
    node: str
    module: str
    op: str
    """With what is fused into it."""
    runner: str
    """`triton`, `torch reference`, `collective` or `refused` if it has a kernel; else `torch.compile` or `torch`."""
    refusal: str = ""
    has_kernel: bool = True


def choose_kernels(model: CompiledModel, graph: Snapshot, kernels: Kernels, use_compile: bool) -> list[Choice]:
    """One for each op that does work, in order. `graph` is the model's before staging, which knows the modules."""
    choices = []
    for staged in model.graphs:
        compiled = {node for island in find_islands(staged, has_kernel) for node in island} if use_compile else set()
        for node in staged.nodes:
            if not (op := graph.get(node.name)) or node.op != "call_function":
                continue
            if has_kernel(node):
                refusal = kernels.refusal(node) or ""
                runner = "refused" if refusal else _runner(node.target, kernels)
                runner = "collective" if node.target in COLLECTIVES else runner
                choices.append(Choice(node.name, op.module, _describe(node), runner, refusal))
            elif node.target is LAYER_NORM and node not in compiled and kernels.name != Kernels.name:
                choices.append(Choice(node.name, op.module, op.function, kernels.name))
            elif op.computes or op.function == "to":  # a cast counts as a view, since it may be one
                runner = "torch.compile" if node in compiled else "torch"
                choices.append(Choice(node.name, op.module, op.function, runner, has_kernel=False))
    return [*choices, Choice("", "(the sampler)", "sample", _runner(ops.sample, kernels))]


def _runner(op: object, kernels: Kernels) -> str:
    return "torch reference" if kernels.implementation(op) is Kernels().implementation(op) else kernels.name


def _describe(node: Node) -> str:
    given, defaults = arguments(node), parameters(node.target)
    used = (name for name in _FEATURES if given.get(name) != defaults.get(name))
    features = dict.fromkeys(_FEATURES[name].format(given[name]) for name in used)
    return f"{op_name(node)} ({', '.join(features)})" if features else op_name(node)


def kernel_table(choices: list[Choice]) -> Table:
    """Repeated layers share a row, and so do the plain ops of one module."""
    rows = []
    for group in group_alike(choices, lambda x: (x.module, f"{x.runner} {x.op * x.has_kernel} {x.refusal}")):
        first = group[0]
        what = ", ".join(dict.fromkeys(choice.op for choice in group)) + (f": {first.refusal}" if first.refusal else "")
        where = fold_paths(choice.module for choice in group) or "(top level)"
        rows.append(Row((first.runner, str(len(group)), where, what), bad=bool(first.refusal)))
    totals = ", ".join(f"{count} {runner}" for runner, count in Counter(x.runner for x in choices).most_common())
    notes = [f"Ops in a step: {totals}. Views are not counted."]
    if any(choice.runner == "triton" for choice in choices):
        notes.append("A triton op picks its method by the number of tokens. A large product may go to cuBLAS.")
    return Table(("Runs on", "Count", "Where", "Ops"), rows, notes)
