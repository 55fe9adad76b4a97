"""Reading and editing exported graphs. Every node's `meta["val"]` is a fake tensor that gives its shape."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from autodeploy.transforms.fakes import fake_call

aten = torch.ops.aten
CAST = aten.to.dtype
RESHAPE = aten.reshape.default
PERMUTE = aten.permute.default
SLICE = aten.slice.Tensor
LINEAR = aten.linear.default


def val(node: Node) -> Any:
    return node.meta.get("val")


def is_op(node: Any, *targets: Any) -> bool:
    """Whether `node` calls one of `targets`. An op such as `aten.mul` stands for all its overloads."""
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    return node.target in targets or getattr(node.target, "overloadpacket", None) in targets


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(val(node), torch.Tensor)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_op(node, CAST, aten.masked_fill, aten.where)


def writes(node: Node) -> bool:
    """Whether `node` changes memory that other nodes may read. A cached op's cache is its own."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and not schema.name.startswith("autodeploy::")


def is_view(node: Node) -> bool:
    """Whether the result may share memory with the first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    schema = getattr(node.target, "_schema", None)
    return schema is not None and any(result.alias_info is not None for result in schema.returns)


def may_change(node: Node) -> bool:
    """Whether `node` is written in place, so that its inputs do not tell its value."""
    return writes(node) or any(writes(user) or (is_view(user) and may_change(user)) for user in node.users)


def _size_key(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_number else expr


def shape(node: Node) -> tuple[Any, ...]:
    """The sizes of a tensor node: ints, and sympy expressions where dynamic. Comparing them adds no guard."""
    return tuple(map(_size_key, val(node).shape))


def numel(node: Node) -> Any:
    return math.prod(shape(node))


def dynamic_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(shape(node)) if not isinstance(size, int)]


def literal_shape(sizes: Sequence[Any]) -> list[int] | None:
    """`sizes` as an argument for reshape, with -1 for the dynamic one. None if several are dynamic."""
    literal = [size if isinstance(size, int) else -1 for size in sizes]
    return literal if literal.count(-1) <= 1 and 0 not in literal else None


@functools.cache
def parameters(target: Any) -> dict[str, Any]:
    """An op's parameter names in order, each with its default (None where it has none)."""
    return {argument.name: argument.default_value for argument in target._schema.arguments}


def arguments(node: Node) -> dict[str, Any]:
    """An op call's arguments by their schema names, with defaults filled in."""
    defaults = parameters(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def args_of(node: Node) -> tuple[Any, ...]:
    """`node.args`, for code that knows their types."""
    return node.args


def source(node: Node) -> Any:
    """The first argument."""
    return node.args[0]


def is_static(value: Any) -> bool:
    """Whether `value` depends on weights and constants alone, and on no input of the graph."""
    if not isinstance(value, Node):
        return True
    stack = [value]
    while stack:
        node = stack.pop()
        if "static" in node.meta:
            continue
        if unknown := [parent for parent in node.all_input_nodes if "static" not in parent.meta]:
            stack += [node, *unknown]
            continue
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        known = node.op != "placeholder" and not random
        node.meta["static"] = known and all(parent.meta["static"] for parent in node.all_input_nodes)
    return value.meta["static"]


def module_of(node: Node) -> str:
    """The path of the innermost module whose forward made `node`; empty at the top level."""
    stack = node.meta.get("nn_module_stack")
    return next(reversed(stack.values()))[0] if stack else ""


def op_name(node: Node) -> str:
    if node.op != "call_function":
        return node.op
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))


def attribute(gm: GraphModule, node: Node) -> Any:
    """The object that a get_attr node reads."""
    return functools.reduce(getattr, str(node.target).split("."), gm)


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def calls(gm: GraphModule, *targets: Any) -> list[Node]:
    """The nodes that call any of `targets`, in order."""
    return [node for node in gm.graph.nodes if is_op(node, *targets)]


def ancestors(nodes: Iterable[Node], enter: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """`nodes` and all that they depend on, in graph order. Nodes that fail `enter` are left out, with their inputs."""
    seen: set[Node] = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node not in seen and enter(node):
            seen.add(node)
            stack += node.all_input_nodes
    return sorted(seen)


def inputs_of(region: Sequence[Node]) -> list[Node]:
    """The nodes outside `region` that it reads, in order of first use."""
    inside = set(region)
    return list(dict.fromkeys(parent for node in region for parent in node.all_input_nodes if parent not in inside))


def erase_unused(node: Node) -> None:
    """Erase `node` if nothing uses it, and then whatever only it used."""
    stack = [node]
    while stack:
        node = stack.pop()
        if not node._erased and not node.users and node.op in ("call_function", "get_attr") and not node.is_impure():
            stack += node.all_input_nodes
            node.graph.erase_node(node)


def substitute(old: Node, new: Node) -> None:
    """Put `new` in the place of `old`, side effects included."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    if not old.users:
        parents = old.all_input_nodes
        old.graph.erase_node(old)
        for parent in parents:
            erase_unused(parent)


class Builder:
    """Inserts calls before one node: `emit = Builder(node); y = emit(aten.relu.default, x)`."""

    def __init__(self, before: Node) -> None:
        self.before = before
        self.made: list[Node] = []

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), val)
        value = fake_call(self._fake_mode, target, fake_args, fake_kwargs)
        return self.with_value(value, target, *args, **kwargs)

    @property
    def _fake_mode(self) -> Any:
        return next(val(node).fake_mode for node in self.before.graph.nodes if is_tensor(node))

    def constant(self, tensor: torch.Tensor) -> Node:
        """Insert a tensor that the pass has computed."""
        gm: Any = self.before.graph.owning_module
        name = next(name for index in itertools.count() if not hasattr(gm, name := f"constant_{index}"))
        gm.register_buffer(name, tensor.to(val(self.before).device))
        with gm.graph.inserting_before(self.before):
            node = gm.graph.get_attr(name)
        node.meta["val"] = self._fake_mode.from_tensor(getattr(gm, name), static_shapes=True)
        self.made.append(node)
        return node

    def with_value(self, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Insert a call whose fake result is already known."""
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.call_function(target, args, kwargs)
        node.meta.update(val=value, nn_module_stack=self.before.meta.get("nn_module_stack"))
        self.made.append(node)
        return node

    def amend(self, node: Node, **changes: Any) -> Node:
        """Another call of `node`'s op, with some arguments changed by name and a result of the same shape."""
        return self.with_value(val(node), node.target, *(arguments(node) | changes).values())

    def hoist(self, static: Node | None) -> None:
        """Move a weight, and what derives it, to before the insertion point."""
        for node in ancestors([static] if static else [], lambda node: node > self.before):
            self.before.prepend(node)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if val(x).dtype == dtype else self(CAST, x, dtype)

    def size(self, size: Any) -> Any:
        """A size from `shape` as an argument, read off the earliest tensor that has it. -1 if none does."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Mul and -1 not in (factors := [self.size(factor) for factor in size.args]):
            return functools.reduce(functools.partial(self, operator.mul), factors)
        earlier = itertools.takewhile(lambda node: node is not self.before, self.before.graph.nodes)
        holder = next((node for node in earlier if is_tensor(node) and size in shape(node)), None)
        return -1 if holder is None else self(aten.sym_size.int, holder, shape(holder).index(size))

    def reshape(self, x: Node, sizes: Sequence[Any]) -> Node:
        """`x` with `sizes`, as `shape` gives them."""
        sizes = [size if isinstance(size, int) or not size.is_Integer else int(size) for size in sizes]
        if tuple(sizes) == shape(x):
            return x
        return self(RESHAPE, x, literal_shape(sizes) or [self.size(size) for size in sizes])

    def expand(self, x: Node, sizes: Sequence[Any]) -> Node:
        """`x` broadcast to `sizes`, as `shape` gives them."""
        x = self.with_rank(x, len(sizes))
        changed = [-1 if old == new else self.size(new) for old, new in zip(shape(x), sizes, strict=True)]
        return x if shape(x) == tuple(sizes) else self(aten.expand.default, x, changed)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        return x if list(order) == sorted(order) else self(PERMUTE, x, list(order))

    def with_rank(self, x: Node, rank: int) -> Node:
        """`x` with the leading axes of size 1 that broadcasting would add."""
        return self.reshape(x, (1,) * (rank - val(x).ndim) + shape(x))
