"""Classifies the masks that a model asks transformers for, by running their predicates over the whole context.

A predicate may read tensors of the batch, such as its padding, so it is traced with the model and run from the graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.attention import visible_keys
from autodeploy.errors import UnsupportedModelError, first_line
from autodeploy.transforms.graph import arguments, aten, calls, erase_unused, module_of, placeholders, source
from autodeploy.transforms.probe import evaluate_at, fill_value

_FIRST_MARK = -(2**40)


def _marks(number: int) -> list[int]:
    """The fill values of the calls by which a predicate's query, key and result are found in the graph."""
    return [_FIRST_MARK + 3 * number + role for role in range(3)]


def trace_predicate(predicate: Callable[..., Tensor], number: int) -> None:
    zero, query, key = (torch.zeros((1, 1), dtype=torch.long) for _ in range(3))
    for tensor, mark in zip((query, key, predicate(zero, zero, query, key)), _marks(number), strict=True):
        tensor.new_full((), mark, dtype=torch.long)


def resolve_masks(gm: GraphModule, length: int) -> None:
    """Give each attention the window and chunk that equal its mask over `length` tokens. Other masks are refused."""
    marked: dict[Any, Node] = {fill_value(node): node for node in calls(gm, aten.new_full)}
    kinds: dict[int, tuple[int | None, int | None]] = {}
    for node in calls(gm, ops.head_major_attention):
        if (number := arguments(node)["window"]) not in kinds:
            query, key, result = (marked[mark] for mark in _marks(number))
            predicate = functools.partial(_run, length, query, key, result)
            kinds[number] = _classify(predicate, length, module_of(node))
        window, chunk = kinds[number]
        node.args, node.kwargs = tuple((arguments(node) | {"window": window, "chunk": chunk}).values()), {}
    for mark, node in marked.items():
        if isinstance(mark, int) and 0 <= mark - _FIRST_MARK < 2**20:
            erase_unused(node)


def _run(length: int, query: Node, key: Node, result: Node, queries: Tensor, keys: Tensor) -> Tensor:
    given = {source(query): queries, source(key): keys, placeholders(result.graph)[1]: torch.arange(length)[None]}
    return evaluate_at(source(result), length, given)


def _classify(predicate: Callable[..., Tensor], length: int, module: str) -> tuple[int | None, int | None]:
    def refusal(reason: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"Cannot compile this model: the attention mask of {module} {reason}.")

    keys = torch.arange(length)[None]
    spread = (torch.linspace(0, length - 1, 13).long(), 2 ** torch.arange(length.bit_length()), torch.arange(4))
    try:
        sees_first = int(predicate(keys.T, torch.zeros_like(keys[:, :1])).expand(length, 1).sum())
        queries = torch.cat((*spread, sees_first + torch.arange(-1, 2))).clamp(0, length - 1).unique()[:, None]
        visible = predicate(queries, keys).expand(len(queries), length)
    except Exception as error:
        cause = "it reads the tokens" if isinstance(error, KeyError) else first_line(error)
        raise refusal(f"depends on more than the positions of query and key ({cause})") from None
    if visible[0, 1:].any():
        raise refusal("lets tokens see later ones, so this is not a causal language model")
    span = None if sees_first == length else sees_first
    for window, chunk in ((span, None), (span, span)) if sees_first else ():
        if torch.equal(visible, visible_keys(queries, keys, window, chunk)):
            return window, chunk
    raise refusal("is neither causal, a sliding window nor in chunks")
