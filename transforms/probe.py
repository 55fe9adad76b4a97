"""Runs a region of a graph on made-up inputs, to learn what it computes however it is spelled."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    RESHAPE,
    SLICE,
    ancestors,
    arguments,
    aten,
    attribute,
    is_op,
    is_static,
    is_tensor,
    may_change,
    numel,
    source,
    val,
)
from autodeploy.transforms.pattern import is_float_cast, is_number

_FILLED_WITH: dict[Any, int] = {
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros], 0),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
}


def example_size(size: Any) -> int:
    """A size as it was when the graph was exported."""
    return size if isinstance(size, int) else size.node.hint


def example_shape(node: Node) -> list[int]:
    return [example_size(size) for size in val(node).shape]


def random_like(node: Node, generator: torch.Generator) -> torch.Tensor:
    """Normal values of `node`'s example shape, in double precision."""
    dtype = torch.complex128 if val(node).is_complex() else torch.float64
    return torch.randn(example_shape(node), dtype=dtype, generator=generator)


@torch.no_grad()
def evaluate(output: Node, given: Mapping[Node, Any], *, rounding: bool = False) -> Any:
    """The value of `output`, on the CPU, when the nodes in `given` have those values.

    A function in `given` stands in for the node's op: it gets the values so far. Unless `rounding` is asked for, all
    floating-point values are in double precision.
    """
    values = {node: value for node, value in given.items() if not callable(value)}

    def is_known_size(node: Node) -> bool:
        return isinstance(val(node), torch.SymInt) and example_size(val(node)) is not None

    for node in ancestors([output], lambda node: node not in values and not is_known_size(node)):
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: values[n] if n in values else example_size(val(n)))
        if node in given:
            value = given[node](values)
        elif node.op == "get_attr":
            assert node.graph.owning_module is not None
            value = attribute(node.graph.owning_module, node).cpu()
        elif is_float_cast(node) and not rounding:
            value = values[source(node)]
        else:
            assert callable(node.target), f"`{output.name}` depends on the input `{node.name}`, which was not given"
            value = node.target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})
        widen = not rounding and isinstance(value, torch.Tensor) and value.is_floating_point()
        values[node] = value.double() if widen else value
    return values[output]


@torch.no_grad()
def evaluate_at(output: Node, length: int, given: Mapping[Node, Any], *, rounding: bool = True) -> Any:
    """The value of `output` for `length` tokens, in a graph with one dynamic size.

    Raises `KeyError` if it reads the values of an input that is not in `given`. Without `rounding`, whatever depends on
    the length is in double precision.
    """
    values = dict(given)

    def concrete(size: Any) -> int:
        if isinstance(size, int):
            return size
        return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, length)))

    def is_known(node: Node) -> bool:
        if node not in values and isinstance(val(node), torch.SymInt) and example_size(val(node)) is not None:
            values[node] = concrete(val(node))
        elif node not in values and (filled := fill_value(node)) is not None:
            values[node] = torch.full(list(map(concrete, val(node).shape)), filled, dtype=val(node).dtype)
        return node in values

    for node in ancestors([output], lambda node: not is_known(node)):
        if node.op == "placeholder":
            raise KeyError(node)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        owner: Any = node.graph.owning_module
        values[node] = attribute(owner, node) if node.op == "get_attr" else node.target(*args, **kwargs)  # type: ignore[operator]
        if not rounding and is_tensor(node) and val(node).is_floating_point():
            exact = values[source(node)] if is_op(node, CAST) and not is_static(node) else values[node]
            values[node] = exact.double()
    return values[output]


def same(a: torch.Tensor, b: torch.Tensor, tolerance: float = 1e-9) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance)


def fill_value(node: Node) -> float | None:
    """The number in every element of `zeros`, `ones_like`, `new_full` and their kin."""
    if is_op(node, aten.full, aten.full_like, aten.new_full):
        return value if isinstance(value := arguments(node)["fill_value"], int | float) else None
    return _FILLED_WITH.get(getattr(node.target, "overloadpacket", None))


def uniform_value(node: Any) -> float | None:
    """The number in every element of a filled tensor, such as a mask of ones, perhaps since moved or converted."""
    if not is_tensor(node) or may_change(node):
        return None
    if not is_op(node, RESHAPE, PERMUTE, SLICE, CAST, aten.expand, aten.clone, aten.contiguous):
        value = fill_value(node)
    else:
        value = uniform_value(source(node))
    return None if value is None else torch.tensor(value, dtype=torch.float64).to(val(node).dtype).item()


def constant(node: Node) -> torch.Tensor | None:
    """The value of `node`, if no input, parameter or write to a buffer can change it.

    A graph whose buffers will be overwritten from a checkpoint lists their names in `gm.meta["loaded"]`.
    """
    if not is_static(node):
        return None
    gm: Any = node.graph.owning_module
    for part in ancestors([node]):
        if may_change(part):
            return None
        if part.op == "get_attr":
            tensor = attribute(gm, part)
            learned = isinstance(tensor, torch.nn.Parameter) or part.target in gm.meta.get("loaded", ())
            if learned or not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                return None
    return evaluate(node, {}, rounding=True)


def number(value: Any) -> float | None:
    """An argument as a Python number, if it is one, or a size or a one-element tensor that is always the same."""
    if not isinstance(value, Node):
        return value if is_number(value) else None
    if isinstance(val(value), torch.SymInt):
        return int(expr) if (expr := val(value).node.expr).is_number else None
    if not isinstance(val(value), torch.Tensor) or numel(value) != 1 or may_change(value):
        return None
    if (filled := fill_value(value)) is not None:
        return torch.tensor(filled, dtype=val(value).dtype).item()
    return None if (tensor := constant(value)) is None else tensor.item()
