"""Starts speculative decoding: checks that the model allows it, and starts the draft model if there is one."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np

from autodeploy.compile.cache import compile_models
from autodeploy.compile.cache_dtype import with_cache_dtype
from autodeploy.compile.model import CompiledModel
from autodeploy.compile.saved_tokenizer import find_tokenizer
from autodeploy.compile.step_costs import step_cost, verifying_seconds
from autodeploy.errors import AutoDeployError, NotEnoughMemoryError, OptionError
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.runtime.config import Limits
from autodeploy.runtime.memory import GIB, free_bytes
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.speculation.draft_model import DraftModel
from autodeploy.runtime.speculation.ngram import NGram
from autodeploy.runtime.speculation.policy import Costs, worthwhile_counts
from autodeploy.runtime.speculation.speculator import Speculator
from autodeploy.runtime.tables import PageTables
from autodeploy.sizing import with_memory_share
from autodeploy.startup import Peers, Speculation, start_runner
from autodeploy.weights.checkpoint import Checkpoint

_DRAFT_STEP_TOKENS = 2048
_log = logging.getLogger("autodeploy")


def start_speculation(target: CompiledModel, tokenizer: Any, options: Options, phases: Phases) -> Speculation | None:
    """Call before the target is loaded, since its cache takes whatever memory is left."""
    if (config := options.speculative_config) is None:
        return None
    _require_support(target)
    if config.decoding_type == "NGram":
        costs = _costs(target, options)
        return Speculation(lambda scheduler, limits: Speculator(NGram(scheduler), scheduler, limits, costs))
    with phases("Start the draft model"):
        if (draft := choose_draft(target, tokenizer, options)) is None:
            _log.warning("The draft model is too slow, beside the target, to save time here. It is not loaded.")
            return None
        with _blaming_the_draft():
            return _start_draft(*draft, target, options)


def choose_draft(
    target: CompiledModel, tokenizer: Any, options: Options
) -> tuple[CompiledModel, Checkpoint, Costs] | None:
    """The draft model, compiled. None if there is none, or if it is too slow to save time."""
    if (config := options.speculative_config) is None:
        return None
    _require_support(target)
    if config.decoding_type == "NGram":
        return None
    with _blaming_the_draft():
        draft, checkpoint = _compile_draft(target, tokenizer, options)
    costs = _costs(target, options)._replace(draft=step_cost(draft, options.device))
    return (draft, checkpoint, costs) if _can_save_time(costs, options.limits(target.max_seq_len)) else None


def _costs(target: CompiledModel, options: Options) -> Costs:
    return Costs(step_cost(target, options.device), verifying_seconds(target, options.device))


@contextmanager
def _blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except AutoDeployError as error:
        raise type(error)(f"The draft model: {error}") from error.__cause__


def _require_support(model: CompiledModel) -> None:
    if model.encoder_info:
        raise OptionError(
            "speculative_config cannot be used with an encoder-decoder model, because no drafter reads its input."
        )
    if model.cache_layout.states:
        raise OptionError(
            "speculative_config cannot be used with a model that has recurrent state, "
            "because a rejected token cannot be taken out of that state."
        )


def _compile_draft(target: CompiledModel, tokenizer: Any, options: Options) -> tuple[CompiledModel, Checkpoint]:
    model, quiet = options.speculative_config.speculative_model, Phases(False)
    if isinstance(model, str | PathLike):
        model = find_model(model, None, weights=not options.skip_loading_weights)
    source = ModelSource(model, options.dtype, options.trust_remote_code, {}, options.skip_loading_weights)
    checkpoint = open_weights(source)
    models = compile_models(source, checkpoint, quiet, use_cache=options.compile_cache)
    _require_support(models[0])
    [draft] = with_cache_dtype(models, options.kv_cache_config.dtype)
    own = None if tokenizer is None else find_tokenizer(source, None, options.compile_cache)
    sizes = (draft.info.vocab_size, target.info.vocab_size)
    if own is None and sizes[0] != sizes[1]:
        raise OptionError(
            f"It has {sizes[0]:,} tokens and the target {sizes[1]:,}, and there are not two tokenizers to show that "
            "they share a vocabulary. Use a model of the target's family."
        )
    if own is not None and _vocabulary(own) != _vocabulary(tokenizer):
        raise OptionError("Its tokenizer has another vocabulary than the target's. Use a model of the target's family.")
    info = dataclasses.replace(draft.info, vocab_size=min(sizes))  # embeddings are often padded, each by its own amount
    return dataclasses.replace(draft, info=info, max_seq_len=min(draft.max_seq_len, target.max_seq_len)), checkpoint


def _vocabulary(tokenizer: Any) -> dict[str, int]:
    """The members of a family may each add special tokens of their own."""
    return tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)


def _can_save_time(costs: Costs, limits: Limits) -> bool:
    """At any batch size: with experts, drafts may pay only once the batch reads most of them anyway."""
    for size in range(1, min(limits.max_drafting_batch_size, limits.max_logit_rows) + 1):
        chances = np.full((size, limits.max_draft_len), DraftModel.priors)
        if worthwhile_counts(chances, limits.max_logit_rows - size, costs) is not None:
            return True
    return False


def _start_draft(
    draft: CompiledModel, checkpoint: Checkpoint, costs: Costs, target: CompiledModel, options: Options
) -> Speculation:
    room = free_bytes(options.device) - draft.weight_bytes - target.weight_bytes
    own_options = draft_options(draft, target, options)
    runner, own_limits, paging, num_pages = start_runner(draft, checkpoint, own_options, Phases(False), Peers())
    rows = own_limits.max_batch_size + 1
    tables = PageTables(paging, num_pages, rows, own_limits.max_seq_len, own_limits.reuse_prefixes)
    drafter = functools.partial(DraftModel, runner, tables, own_limits, draft.info.vocab_size)

    def speculator(scheduler: Scheduler, limits: Limits) -> Speculator:
        return Speculator(drafter(scheduler, costs), scheduler, limits, costs)

    taken = num_pages * draft.cache_layout.page_bytes(own_limits.page_size) / room
    fraction = options.kv_cache_config.free_gpu_memory_fraction
    return Speculation(speculator, max(1 - taken / fraction, math.ulp(1)) / (1 - taken))


def draft_options(draft: CompiledModel, target: CompiledModel, options: Options) -> Options:
    """On one rank, whole, and with room for the sequences that it can draft for at once.

    The two caches divide the memory that is meant for the cache, so that they hold as many tokens as each other.
    """
    free, weights = free_bytes(options.device), draft.weight_bytes + target.weight_bytes
    if weights >= free:
        raise NotEnoughMemoryError(
            f"Its weights and the target's take {weights / GIB:.1f} GiB, and {options.device} has {free / GIB:.1f} GiB "
            "free. Free some memory, or use a smaller draft, or decoding_type 'NGram', which needs none."
        )
    own, theirs = (len(x.cache_layout.windows) * x.cache_layout.token_bytes for x in (draft, target))
    share = own / (own + theirs) * (free - weights) / (free - draft.weight_bytes)
    return dataclasses.replace(
        with_memory_share(options, share),
        speculative_config=None,
        max_batch_size=options.speculative_config.max_concurrency,
        max_num_tokens=min(options.max_num_tokens, _DRAFT_STEP_TOKENS),
        max_seq_len=None,
        attn_backend=options.attn_backend.removesuffix("+flashinfer"),
        world_size=None,
        tensor_parallel_size=None,
        moe_expert_parallel_size=None,
    )
