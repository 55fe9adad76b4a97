"""A graph at one moment, as plain data. It outlives the passes that follow, and holds no weights."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from autodeploy.transforms.graph import is_tensor, is_view, module_of, op_name, parameters, shape, val


class Op(NamedTuple):
    name: str
    kind: str
    """`Node.op`, but "static" for what needs no input, and "size" for shape arithmetic and export's checks."""
    function: str
    args: tuple[Any, ...]
    """With names or attribute paths in place of nodes, as in `kwargs`."""
    kwargs: dict[str, Any]
    defaults: dict[str, Any]
    inputs: tuple[str, ...]
    module: str
    shape: tuple[int, ...] | None
    """A dynamic size is -1."""
    is_view: bool

    @property
    def flows(self) -> bool:
        """Whether it is on the way from the graph's inputs to its outputs."""
        return self.kind not in ("static", "size")

    @property
    def computes(self) -> bool:
        return self.kind.startswith("call") and not self.is_view

    def code(self) -> str:
        """One line of Python, without the arguments that are at their defaults."""
        if not self.defaults:
            words = [*map(_word, self.args), *(f"{name}={_word(x)}" for name, x in self.kwargs.items())]
            return f"{self.name} = {self.function}({', '.join(words)})"
        given, words, by_name = dict(zip(self.defaults, self.args, strict=False)) | self.kwargs, [], False
        for name, default in self.defaults.items():
            if given.get(name, default) == default:
                by_name = True
            else:
                words.append(f"{name}={_word(given[name])}" if by_name or default is not None else _word(given[name]))
        return f"{self.name} = {self.function}({', '.join(words)})"


Snapshot = dict[str, Op]
"""By name, in the graph's order. A graph never uses a name twice, so a name means one node in all its snapshots."""


def _word(value: Any) -> str:
    return f"[{', '.join(map(_word, value))}]" if isinstance(value, list | tuple) else str(value)


def snapshot(graph: Graph) -> Snapshot:
    """Nodes that have not changed share their `Op` with earlier snapshots, which keeps one for every pass cheap."""
    ops: Snapshot = {}
    for node in graph.nodes:
        state = (node.name, node.target, node.args, node.kwargs, val(node))  # an edit replaces one of these objects
        earlier, op = node.meta.get("snapshot", (None, None))
        if op is None or not all(map(operator.is_, state, earlier)):
            op = _describe(node, ops)
            node.meta["snapshot"] = state, op
        ops[node.name] = op
    return ops


def _describe(node: Node, earlier: Snapshot) -> Op:
    inputs = tuple(parent.name for parent in node.all_input_nodes)
    args, kwargs = map_arg((node.args, node.kwargs), _reference)
    return Op(
        node.name,
        _kind(node, [earlier[name] for name in inputs if name in earlier]),
        str(node.target) if node.op in ("call_module", "call_method") else op_name(node),
        args,
        dict(kwargs),
        parameters(node.target) if hasattr(node.target, "_schema") else {},
        inputs,
        module_of(node),
        tuple(size if isinstance(size, int) else -1 for size in shape(node)) if is_tensor(node) else None,
        is_view(node) or node.target is operator.getitem,
    )


def _reference(node: Node) -> str:
    return str(node.target) if node.op == "get_attr" else node.name


def _kind(node: Node, parents: list[Op]) -> str:
    if node.op in ("placeholder", "output"):
        return node.op
    if all(parent.kind == "static" for parent in parents):
        return "static"
    is_check = val(node) is None and not node.users
    return "size" if is_check or isinstance(val(node), torch.SymInt | torch.SymBool | int) else node.op
