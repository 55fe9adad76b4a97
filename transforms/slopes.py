"""Recognises ALiBi: a bias on the scores that is a straight line over the keys, with a slope for each head.

A softmax ignores whatever is added to a whole row, so it does not matter where the model lets that line start.
"""

from typing import Any

import torch
from torch.fx import Node

from autodeploy.transforms.graph import (
    CAST,
    PERMUTE,
    RESHAPE,
    SLICE,
    Builder,
    args_of,
    arguments,
    aten,
    dynamic_axes,
    is_op,
    is_static,
    is_tensor,
    shape,
    source,
    val,
)
from autodeploy.transforms.masks import Term
from autodeploy.transforms.probe import constant, evaluate_at, number, uniform_value


def _is_straight(x: torch.Tensor, axis: int) -> bool:
    """To within float32's rounding of its largest element."""
    steps, rounding = x.double().diff(dim=axis), 1e-6 * x.double().abs().amax(axis, keepdim=True)
    return bool(((steps - steps.mean(axis, keepdim=True)).abs() <= rounding).all())


def _is_level(node: Any) -> bool:
    """Whether it is the same for all queries and keys, and no weight."""
    return not is_tensor(node) or uniform_value(node) is not None or constant(node) is not None


def _is_affine(node: Node, least_bytes: int) -> bool:
    """Whether, at every length, its elements are an affine function of the indices along its dynamic axes."""
    if _is_level(node):
        return True
    if is_static(node) or val(node).element_size() < least_bytes:
        return False
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    if is_op(node, aten.arange):
        return number(arguments(node).get("step", 1)) is not None
    if is_op(node, aten.cumsum):
        return uniform_value(source(node)) is not None
    if is_op(node, SLICE):
        whole = node
        while is_op(whole, SLICE) and arguments(whole)["step"] == 1:
            whole = source(whole)
        table = constant(whole)
        return table is not None and all(table.shape[i] < 3 or _is_straight(table, i) for i in dynamic_axes(node))
    if is_op(node, aten.mul):
        linear = tensors == node.all_input_nodes and any(map(_is_level, args_of(node)))
    elif is_op(node, CAST):
        linear = val(node).is_floating_point()
    else:
        linear = is_op(node, aten.add, aten.sub, aten.rsub, aten.neg, aten.expand, RESHAPE, PERMUTE)
    return linear and all(_is_affine(x, least_bytes) for x in tensors)


def slopes_of(emit: Builder, term: Term, stage: Node, axes: tuple[int, int], q: Node) -> Node | None:
    """The `slopes` that do what `term` does to the scores `stage`, whose queries and keys are on `axes`."""
    if term.kind != "add" or axes != (-2, -1) or not _is_affine(term.tensor, val(q).element_size()):
        return None
    batch, _, heads, _ = shape(q)
    if batch != 1 or not isinstance(heads, int) or dynamic_axes(stage) != [val(stage).ndim - 2, val(stage).ndim - 1]:
        return None
    lead, steps = shape(stage)[:-2], []
    for length in (3, 4):  # the slopes must not follow the length
        bias = term.number * evaluate_at(term.tensor, length, {}, rounding=False).double()
        steps.append(bias.expand(*lead, length, length).reshape(heads, length, length).diff().flatten(1))
    slopes = steps[0][:, 0]
    straight = torch.allclose(torch.cat(steps, 1), slopes[:, None], rtol=1e-4, atol=0)
    return emit.constant(slopes.float()) if straight else None
