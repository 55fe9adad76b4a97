"""Runs a region of a graph on made-up inputs, to learn what it computes however it is spelled."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from autodeploy.transforms.graph import ancestors, attribute, source, val
from autodeploy.transforms.pattern import is_float_cast


def example_size(size: Any) -> int:
    """A size as it was when the graph was exported."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def example_shape(node: Node) -> list[int]:
    return [example_size(size) for size in val(node).shape]


def random_like(node: Node, generator: torch.Generator) -> torch.Tensor:
    """Normal values of `node`'s example shape, in double precision."""
    dtype = torch.complex128 if val(node).is_complex() else torch.float64
    return torch.randn(example_shape(node), dtype=dtype, generator=generator)


@torch.no_grad()
def evaluate(output: Node, given: Mapping[Node, Any]) -> Any:
    """The value of `output` when the nodes in `given` have those values. Floating-point casts are skipped."""
    values = dict(given)
    for node in ancestors([output], lambda node: node not in given and not isinstance(val(node), torch.SymInt)):
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: values[n] if n in values else example_size(val(n)))
        if node.op == "get_attr":
            values[node] = attribute(node.graph.owning_module, node)
        elif is_float_cast(node):
            values[node] = values[source(node)]
        else:
            assert callable(node.target), f"`{output.name}` depends on the input `{node.name}`, which was not given"
            values[node] = node.target(*args, **kwargs)
    return values[output]


def same(a: torch.Tensor, b: torch.Tensor, tolerance: float = 1e-9) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance)
