"""What an engine would make of a model, worked out from its config and code alone."""

import dataclasses
from itertools import chain
from os import PathLike
from typing import Any

from autodeploy.compile.cache_dtype import with_cache_dtype
from autodeploy.compile.kernels import kernels_for
from autodeploy.compile.lowering import require_support
from autodeploy.compile.model import CompiledModel
from autodeploy.compile.pipeline import compile_exported, plan_passes
from autodeploy.errors import NotEnoughMemoryError, UnsupportedModelError
from autodeploy.explain.explanation import Explanation
from autodeploy.explain.kernels import choose_kernels
from autodeploy.explain.memory import MemoryPlan, plan_memory
from autodeploy.explain.sharding import RankPlan
from autodeploy.frontend.export import export_source
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.tokenizer import choose_tokenizer
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.speculation import choose_draft, draft_options

__all__ = ["Explanation", "explain"]


def explain(model: Any, **options: Any) -> Explanation:
    """Compile `model` as `LLM(model, **options)` would, but fetch and read no weights, and start no engine.

    A model that the engine would refuse raises nothing: the result has what was learned up to then, and the `refusal`.
    """
    chosen, is_name = Options(**options), isinstance(model, str | PathLike)
    plan_passes(chosen.transforms, 1)  # a mistake in it should not wait for the export
    result = Explanation(str(model) if is_name else type(model).__name__, chosen)
    model = find_model(model, chosen.revision, weights=False) if is_name else model
    kwargs = dict(chosen.model_kwargs)
    source = ModelSource(model, chosen.dtype, chosen.trust_remote_code, kwargs, True, chosen.quantization)
    try:
        _fill(result, source, chosen)
    except (UnsupportedModelError, NotEnoughMemoryError) as error:
        result.refusal = str(error)
    return result


def _fill(result: Explanation, source: ModelSource, options: Options) -> None:
    phases = Phases(options.verbose)
    with phases("Export the graph"):
        exported = export_source(source, {}, options.max_seq_len)
    result.dtype = exported.info.dtype
    with phases("Run the passes"):
        models = compile_exported(
            exported, options.transforms, False, options.mesh, result.reports.append, source.quantization
        )
    models = with_cache_dtype(models, options.kv_cache_config.dtype)
    kernels = kernels_for(options.attn_backend, options.device)
    result.kernels = choose_kernels(models[0], result.reports[-1].after, kernels, options.uses_compile)
    draft = _plan_draft(models[0], source, options)
    memories = [plan_memory(model, options, None if rank else draft) for rank, model in enumerate(models)]
    result.memory = min(memories, key=lambda memory: (memory.num_pages, -memory.weight_bytes))
    if len(models) > 1:
        result.sharding = exported.gm.meta["sharding"]
        result.ranks = [RankPlan(x, [*chain(*model.collectives)]) for x, model in zip(memories, models, strict=True)]
    for model, memory in zip(models, memories, strict=True):
        require_support(model, kernels)
        memory.require_fit(model, options)


def _plan_draft(target: CompiledModel, source: ModelSource, options: Options) -> MemoryPlan | None:
    """None unless the engine would load a draft model, which it does on the first rank."""
    if (config := options.speculative_config) is None:
        return None
    needs_tokenizer = config.speculative_model is not None and not options.skip_tokenizer_init
    tokenizer = choose_tokenizer(source, options.tokenizer) if needs_tokenizer else None
    chosen = choose_draft(
        target, tokenizer, dataclasses.replace(options, skip_loading_weights=True, compile_cache=False)
    )
    return chosen and plan_memory(chosen[0], draft_options(chosen[0], target, options))
