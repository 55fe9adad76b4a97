"""Gives sparse attention one form: the top of causally masked scores, beside a causal mask.

Newer transformers goes through three helpers, which also serve padded and packed batches. For one unpadded sequence
they reduce to that form. Each is checked against it on a small case, and the mask's predicate rules out padding.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from autodeploy.frontend.patching import refuse, replacing

_KEYS, _SELECT, _MASK = "prepare_indexer_keys", "select_indexer_tokens", "build_attention_mask_from_topk"
_PROBE_TOKENS, _PROBE_BUDGET = 9, 4


def _causal(scores: Tensor) -> Tensor:
    at = torch.arange(scores.shape[-1])
    return torch.where(at <= at[:, None], scores.new_zeros(()), -torch.inf)


def _select(scores: Tensor, budget: int) -> Tensor:
    return (scores + _causal(scores)).topk(torch.sym_min(budget, scores.shape[-1]))[1]


def _visible(counts: Tensor, batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    """Causal only if `counts`, the running number of real tokens, leaves none out."""
    return (key < counts[0][query + 1]) & (counts[0][key + 1] == key + 1)


@contextmanager
def plain_indexers(files: set[Any], declare: Callable[[Tensor, Any, Tensor], None]) -> Iterator[None]:
    """`declare(mask, predicate, indices)` says that a mask is `predicate` once `indices` are attended to."""
    chosen: list[tuple[Tensor, Tensor]] = []
    unproven: dict[int, Tensor] = {}
    proven: set[int] = set()
    checks: dict[Any, Callable[[], None]] = {}

    def stand_in(name: str, original: Any, given: dict[str, Any]) -> Tensor:
        checks[original] = functools.partial(_require_equal, name, original, given.get("config"))
        if name == _MASK:
            mask, indices = original(**given), given["topk_indices"]
            for counts in (counts for own, counts in chosen if own is indices):
                declare(mask := mask + _causal(mask), functools.partial(_visible, counts), indices)
                proven.add(id(counts))
            return mask
        values, counts, *budget = given.values()
        if str(tuple(counts.shape)) != str((1, values.shape[1] + 1)) or len(budget) != (name == _SELECT):
            del checks[original]  # another model's function of the same name
            return original(**given)
        unproven[id(counts)] = counts
        if name == _SELECT:
            chosen.append((values := _select(values, *budget), counts))
        return values

    with replacing(files, (_KEYS, _SELECT, _MASK), stand_in):
        yield
    if unproven.keys() - proven:
        raise refuse(_SELECT, "chooses keys for something other than attention, which is not supported")
    for check in checks.values() if unproven else ():
        check()


def _require_equal(name: str, original: Callable[..., Tensor], config: Any) -> None:
    scores = torch.randn(1, _PROBE_TOKENS, _PROBE_TOKENS, generator=torch.Generator().manual_seed(0))
    counts, ours = torch.arange(_PROBE_TOKENS + 1)[None], _select(scores, _PROBE_BUDGET)
    if name == _KEYS:
        equal = torch.equal(original(scores, counts), scores)
    elif name == _SELECT:
        seen = ours.where(ours <= counts[:, :-1, None], -1)
        equal = torch.equal(original(scores, counts, _PROBE_BUDGET).long().sort()[0], seen.sort()[0])
    else:
        seen = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, ours, True)
        equal = torch.equal(original(config, ours, scores, _PROBE_TOKENS)[:, 0] == 0, seen)
    if not equal:
        raise refuse(name, "does not compute what is known by that name")
