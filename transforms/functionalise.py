"""Rewrites in-place ops on intermediate values as pure ones, so that patterns can move and merge nodes freely."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from autodeploy.transforms.graph import (
    RESHAPE,
    Builder,
    arguments,
    aten,
    is_op,
    is_tensor,
    is_view,
    shape,
    source,
    val,
    writes,
)

_RESHAPES = (aten.view, aten.reshape, aten.unsqueeze, aten.squeeze, aten.flatten, aten.unflatten)
_SELF_INVERSE = (aten.transpose, aten.swapaxes, aten.t, aten.mT, aten.numpy_T)
_IDENTITIES = (aten.alias, aten.detach, aten.contiguous, aten.to)


def functionalise(graph: Graph) -> None:
    """Writes to inputs and buffers stay, as do writes through views that cannot be undone."""
    for node in [node for node in graph.nodes if writes(node) and is_tensor(node)]:
        pure = _pure_variant(node.target)
        chain = [source(node)]
        while _aliases_source(chain[-1]):
            chain.append(source(chain[-1]))
        *views, base = chain
        if pure and base.op == "call_function" and not writes(base) and all(map(_can_undo, views)):
            _replace_write(node, pure, views, base)


def _pure_variant(target: Any) -> Any:
    name = target.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if target.namespace == "aten" and name.endswith("_") else None
    wanted = [(argument.name, str(argument.type)) for argument in target._schema.arguments]
    for overload in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if [(argument.name, str(argument.type)) for argument in overload._schema.arguments] == wanted:
            return overload
    return None


def _first_tensor(node: Node) -> Any:
    return val(node)[0] if isinstance(val(node), list | tuple) else val(node)


def _aliases_source(node: Node) -> bool:
    if not is_view(node):
        return False
    if not is_op(node, aten.reshape, aten.flatten, aten.contiguous, aten.to):  # these copy when they have to
        return True
    return torch._C._is_alias_of(_first_tensor(node), _first_tensor(source(node)))  # type: ignore[attr-defined]


def _can_undo(view: Node) -> bool:
    if is_op(view, *_RESHAPES):
        return val(view).dtype == val(source(view)).dtype
    return is_op(view, aten.slice, aten.select, aten.permute, *_SELF_INVERSE, *_IDENTITIES)


def _undo(emit: Builder, view: Node, value: Node) -> Node:
    """The source of `view`, as it is once `view` holds `value`."""
    parent, (_, *options) = source(view), arguments(view).values()
    if is_op(view, aten.slice):
        return emit(aten.slice_scatter.default, parent, value, *options)
    if is_op(view, aten.select):
        return emit(aten.select_scatter.default, parent, value, *options)
    if is_op(view, aten.permute):
        order = [axis % val(view).ndim for axis in options[0]]
        return emit.permute(value, [order.index(axis) for axis in range(len(order))])
    if is_op(view, *_SELF_INVERSE):
        return emit(view.target, value, *options)
    if is_op(view, *_IDENTITIES):
        return value
    sizes = [
        size if isinstance(size, int) else emit(aten.sym_size.int, parent, i) for i, size in enumerate(shape(parent))
    ]
    return emit(RESHAPE, value, sizes)


def _replace_write(write: Node, pure: Any, views: list[Node], base: Node) -> None:
    emit = Builder(write)
    value = emit.cast(emit(pure, *write.args, **write.kwargs), val(write).dtype)
    for view in views:
        value = _undo(emit, view, value)

    aliases = [base]
    for alias in aliases:
        aliases += [user for user in alias.users if user <= write and _aliases_source(user) and source(user) is alias]
    # Every later reader of that memory gets the same view of the new value instead.
    renewed = {base: value}
    for alias in sorted(aliases[1:]):
        parent = renewed[source(alias)]
        if writes(alias):
            renewed[alias] = parent
        elif alias.target is operator.getitem:
            renewed[alias] = emit(operator.getitem, parent, alias.args[1])
        elif is_op(alias, aten.view.default):
            renewed[alias] = emit(RESHAPE, parent, *alias.args[1:])
        else:
            renewed[alias] = emit(alias.target, parent, *alias.args[1:], **alias.kwargs)
    for alias, new in renewed.items():
        alias.replace_all_uses_with(new, delete_user_cb=lambda user: user > write)
    write.graph.erase_node(write)
