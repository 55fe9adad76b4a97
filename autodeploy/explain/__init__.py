"""What an engine would make of a model, worked out from its config and code alone."""

from os import PathLike
from typing import Any

from autodeploy.compile.kernels import kernels_for
from autodeploy.compile.lowering import require_support
from autodeploy.compile.pipeline import plan_passes
from autodeploy.compile.staging import stage
from autodeploy.errors import NotEnoughMemoryError, UnsupportedModelError
from autodeploy.explain.explanation import Explanation
from autodeploy.explain.kernels import choose_kernels
from autodeploy.explain.memory import plan_memory
from autodeploy.frontend.export import export_source
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource
from autodeploy.options import Options
from autodeploy.progress import Phases
from autodeploy.transforms import run_passes

__all__ = ["Explanation", "explain"]


def explain(model: Any, **options: Any) -> Explanation:
    """Compile `model` as `LLM(model, **options)` would, but fetch and read no weights, and start no engine.

    A model that the engine would refuse raises nothing: the result has what was learned up to then, and the `refusal`.
    """
    chosen, is_name = Options(**options), isinstance(model, str | PathLike)
    plan_passes(chosen.transforms, 1)  # a mistake in it should not wait for the export
    result = Explanation(str(model) if is_name else type(model).__name__, chosen)
    model = find_model(model, chosen.revision, weights=False) if is_name else model
    source = ModelSource(model, chosen.dtype, chosen.trust_remote_code, dict(chosen.model_kwargs), random_weights=True)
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
        for function in plan_passes(options.transforms, exported.max_seq_len):  # singly, to keep those before a refusal
            result.reports += run_passes(exported.gm, [function])
        model = stage(exported)
    kernels = kernels_for(options.attn_backend, options.device)
    result.kernels = choose_kernels(model, result.reports[-1].after, kernels, options.uses_compile)
    result.memory = plan_memory(model, options)
    require_support(model, kernels)
    result.memory.require_fit(model, options)
