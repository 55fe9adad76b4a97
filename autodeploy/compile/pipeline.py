"""The passes that turn an exported graph into a compiled model, and the `transforms` option that edits their list."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy import transforms as passes
from autodeploy.compile.model import ONE_RANK, CompiledModel, Mesh
from autodeploy.compile.packing import feature_unit, keep_packed
from autodeploy.compile.ranks import compile_ranks
from autodeploy.compile.staging import stage
from autodeploy.errors import OptionError, UnsupportedModelError, unknown_name
from autodeploy.frontend.export import Exported
from autodeploy.frontend.isolation import isolated
from autodeploy.transforms import Report

PIPELINE: list[Callable[..., Report]] = [
    passes.normalise,
    passes.match_rms_norm,
    passes.match_rope,
    passes.match_attention,
    passes.match_activation,
    passes.match_moe,
    passes.match_positions,
    passes.prove_tokenwise,
    passes.tabulate_positions,
    passes.fuse_routing,
    passes.absorb_latents,
    passes.quantise_fp8,
    passes.fuse_sibling_linears,
    passes.fuse_linear_activation,
    passes.fuse_residual,
    passes.fuse_residual_norm,
    passes.fuse_norm_linear,
    passes.insert_cache,
    passes.fuse_rope_append,
    passes.fuse_qk_norm,
]
SHARDING: dict[str, list[Any]] = {
    "absorb_latents": [
        passes.shard_ep,
        passes.shard_tp,
        passes.shard_bmm,
        passes.apply_sharding,
        passes.fuse_all_reduces,
    ],
    "fuse_norm_linear": [passes.fuse_allreduce_residual_rms_norm, passes.fuse_linear_allreduce],
}
"""The passes that several ranks add, by the pass that they come before."""
_REQUIRED = {"apply_sharding", "normalise", "match_attention", "prove_tokenwise", "insert_cache"}
_VERIFY_TOKENS = 24


def plan_passes(
    transforms: Any, max_seq_len: int, mesh: Mesh = ONE_RANK, quantization: str | None = None
) -> list[functools.partial[Any]]:
    """`PIPELINE` as the user's `transforms` amend it.

    It is a list of the user's own passes, or a mapping from a name to False (off), a function (a new pass), or
    options. Among options, `enabled` switches a pass, `function` gives a new one, and `after` places it.
    New passes go last among those that recognise, where `prove_tokenwise` still covers them.
    """
    functions = (function for own in PIPELINE for function in (*SHARDING.get(own.__name__, ()), own))
    planned = {function.__name__: functools.partial(function) for function in functions}
    planned["tabulate_positions"].keywords["max_seq_len"] = max_seq_len
    order, switched_off = list(planned), _fit_to_mesh(planned, mesh)
    switched_off |= set() if quantization else {"quantise_fp8"}
    for name, setting in _by_name(transforms):
        if name == "quantise_fp8":
            raise OptionError("transforms cannot set quantise_fp8. The option quantization='fp8' switches it on.")
        options = _as_options(name, setting)
        function, after = options.pop("function", None), options.pop("after", None)
        enabled = options.pop("enabled", True)
        if name in _REQUIRED and (not enabled or function or after):
            raise OptionError(f"The pass {name} cannot be switched off, replaced or moved: the engine needs it.")
        if function is None and name not in planned:
            raise unknown_name("pass", name, planned)
        if after is not None and (after == name or after not in planned):
            raise unknown_name("pass", after, planned.keys() - {name})
        if function is not None:
            planned[name] = functools.partial(function)
        if after is not None or name not in order:
            order = [other for other in order if other != name]
            order.insert(order.index(after) + 1 if after else order.index("prove_tokenwise"), name)
        _configure(name, planned[name], options)
        switched_off |= set() if enabled else {name}
    return [planned[name] for name in order if name not in switched_off]


def _fit_to_mesh(planned: dict[str, functools.partial[Any]], mesh: Mesh) -> set[str]:
    """Give the sharding passes their sizes. Returns those that the mesh has no use for."""
    for name in ("shard_ep", "shard_tp", "shard_bmm"):
        planned[name].keywords["world_size"] = mesh.world_size
    planned["shard_ep"].keywords["ep_size"] = mesh.ep_size
    planned["apply_sharding"].keywords["rank"] = 0
    if mesh.world_size == 1:
        return {function.__name__ for functions in SHARDING.values() for function in functions}
    unused = {"shard_ep": mesh.ep_size == 1, "shard_tp": mesh.only_experts}
    return {name for name, off in (unused | {"fuse_linear_allreduce": not mesh.fuses_products}).items() if off}


def _by_name(transforms: Any) -> list[tuple[str, Any]]:
    if isinstance(transforms, Mapping):
        return list(transforms.items())
    if transforms is None or (isinstance(transforms, list | tuple) and all(map(callable, transforms))):
        return [(f"transforms[{index}]", function) for index, function in enumerate(transforms or ())]
    raise OptionError("transforms must be a list of passes, or a dict from a pass's name to its settings.")


def _as_options(name: str, setting: Any) -> dict[str, Any]:
    if callable(setting):
        return {"function": setting}
    if isinstance(setting, bool):
        return {"enabled": setting}
    if not isinstance(setting, Mapping):
        raise OptionError(f"transforms[{name!r}] must be True, False, a function or a dict, not {setting!r}.")
    return dict(setting)


def _configure(name: str, function: functools.partial[Any], options: dict[str, Any]) -> None:
    parameters = list(_signature(function.func).parameters.values())[1:]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        settable = {parameter.name for parameter in parameters} - function.keywords.keys()
        for option in options.keys() - settable:
            raise unknown_name(f"option of the pass {name}:", option, {*settable, "enabled", "after"})
    function.keywords.update(options)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14, a user's annotations may name what only a type checker imports."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _example(exported: Exported) -> list[torch.Tensor]:
    generator, encoder = torch.Generator().manual_seed(0), exported.encoder

    def text(vocab_size: int, limit: int) -> list[torch.Tensor]:
        length = min(_VERIFY_TOKENS, limit)
        return [torch.randint(vocab_size, (1, length), generator=generator), torch.arange(length)[None]]

    inputs = text(exported.info.vocab_size, exported.max_seq_len)
    if encoder and encoder.features:
        return [*inputs, torch.randn(1, *encoder.features, generator=generator).to(encoder.dtype)]
    return inputs + (text(encoder.vocab_size, encoder.length) if encoder else [])


@isolated()
def compile_exported(
    exported: Exported,
    transforms: Any = None,
    verify: bool = False,
    mesh: Mesh = ONE_RANK,
    on_report: Callable[[Report], None] = lambda report: None,
    quantization: str | None = None,
) -> list[CompiledModel]:
    """A model for each rank. The passes edit `exported.gm`, which must hold its real weights to `verify` them.

    `on_report` hears of each pass as it ends, for the first rank.
    """
    if exported.encoder and mesh.world_size > 1:
        raise UnsupportedModelError(
            "An encoder-decoder model runs on one device: its encoder is not sharded. Drop world_size."
        )
    example = _example(exported) if verify else None

    def run(gm: GraphModule, functions: list[Any], rank: int = 0) -> None:
        for group in [functions] if verify else ([function] for function in functions):
            for report in passes.run_passes(gm, group, verify=example):
                if rank == 0:
                    on_report(report)

    planned = plan_passes(transforms, exported.max_seq_len, mesh, quantization)
    if mesh.world_size == 1:
        run(exported.gm, planned)
        return [keep_packed(stage(exported))]
    cut = [function.func for function in planned].index(passes.apply_sharding)
    exported.gm.meta["feature_unit"] = feature_unit(exported.recipes)
    run(exported.gm, planned[:cut])
    later, ours = planned[cut + 1 :], [*PIPELINE, *itertools.chain(*SHARDING.values())]
    may_read_weights = any(function.func not in ours for function in later)
    return compile_ranks(exported, later, mesh.world_size, run, separately=verify or may_read_weights)
