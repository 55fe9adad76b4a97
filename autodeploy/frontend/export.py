"""Exports a model, without its weights, to a graph with a dynamic number of tokens."""

import linecache
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, replace
from io import StringIO
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.graph import CodeGen

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import AutoDeployError, UnsupportedModelError, first_line
from autodeploy.frontend import interfaces, key_mapping, seq2seq
from autodeploy.frontend.branches import Branches
from autodeploy.frontend.computed import compute_absent
from autodeploy.frontend.edits import runs_foreign_code
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelInfo, ModelSource, open_weights
from autodeploy.frontend.lean import LeanTracing
from autodeploy.frontend.masks import resolve_masks
from autodeploy.frontend.overflow import AlwaysClamp
from autodeploy.frontend.rotary import tabulate_angles
from autodeploy.frontend.routed import EveryExpert
from autodeploy.frontend.single_token import require_same_code_for_one_token
from autodeploy.frontend.skeleton import build_skeleton, describe, quiet_transformers
from autodeploy.transforms.graph import (
    ancestors,
    args_of,
    arguments,
    aten,
    attribute,
    calls,
    is_static,
    is_tensor,
    numel,
    placeholders,
    val,
)
from autodeploy.transforms.probe import evaluate_at
from autodeploy.transforms.unwrap import inline_grad_regions
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.loading import load_weights
from autodeploy.weights.recipes import Recipe

DEFAULT_MAX_CONTEXT = 262_144
_EXAMPLE_TOKENS = 7
_ROOT = "wrapped"


@dataclass
class Exported:
    gm: GraphModule
    """`gm(input_ids, position_ids) -> logits`, with zeros for weights."""
    recipes: dict[str, Recipe]
    """By attribute name. The graph's other attributes are constants, and hold their real values."""
    info: ModelInfo
    max_seq_len: int
    """The longest sequence for which the graph is known to compute what the model does."""
    code_files: set[str]
    """The source files that define the model's modules."""
    encoder: EncoderInfo | None = None

    def fill(self, checkpoint: Checkpoint) -> None:
        """Give the graph its real weights."""
        for name, tensor in load_weights(self.recipes, checkpoint, {}, torch.device("cpu")).items():
            path, _, leaf = name.rpartition(".")
            module = self.gm.get_submodule(path)
            setattr(module, leaf, nn.Parameter(tensor, False) if leaf in module._parameters else tensor)


def export(
    model: Any,
    *,
    dtype: torch.dtype | None = None,
    weights: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
    model_kwargs: dict[str, Any] | None = None,
) -> GraphModule:
    """Export an id, a folder or a loaded transformers model as `gm(input_ids, position_ids) -> logits`, on the CPU.

    Both inputs are (1, tokens). `dtype` defaults to float32, or to a loaded model's own. Without `weights`, none are
    downloaded or read and all are zero, which is enough to run passes on a model of any size. The graph of an
    encoder-decoder model also takes `encoder_input`: features, or token ids and then their `encoder_positions`.
    """
    if isinstance(model, str | PathLike):
        model, dtype = find_model(model, revision, weights=weights), dtype or torch.float32
    source = ModelSource(model, dtype, trust_remote_code, model_kwargs or {}, random_weights=not weights)
    checkpoint = open_weights(source)
    exported = export_source(source, checkpoint)
    if weights:
        exported.fill(checkpoint)
    gm = GraphModule(exported.gm, exported.gm.graph)  # a lazy one cannot be traced or scripted
    gm.meta = exported.gm.meta
    return gm


def export_source(source: ModelSource, checkpoint: Checkpoint, max_seq_len: int | None = None) -> Exported:
    with quiet_transformers():
        model = build_skeleton(source, checkpoint)
        if source.folder is not None and not source.random_weights:
            compute_absent(model, checkpoint)
        encoder = seq2seq.describe_encoder(model, source) if model.config.is_encoder_decoder else None
        info = describe(model, source)
        length = info.resolve_length(max_seq_len, DEFAULT_MAX_CONTEXT)
        tabulate_angles(model, max(length, _EXAMPLE_TOKENS))
        gm, branches = _trace(model, length, encoder)
        if encoder and not encoder.features:
            encoder = replace(encoder, length=min(encoder.length, _position_rows(gm, *placeholders(gm.graph)[2:])))
        if encoder:  # the embedding that transformers calls the model's may be the encoder's
            info = replace(info, vocab_size=seq2seq.decoder_vocab_size(gm, encoder))
        branches.require_every_length(gm, length, encoder.largest_size if encoder else 0)
        if (
            rows := _position_rows(gm, *placeholders(gm.graph)[:2])
        ) < length:  # the config states no context, or too long a one
            info = replace(info, context_length=rows)
            length = info.resolve_length(max_seq_len, DEFAULT_MAX_CONTEXT)
        if source.folder is None and runs_foreign_code(model):
            require_same_code_for_one_token(model, encoder)
    used = [str(node.target) for node in gm.graph.find_nodes(op="get_attr")]
    if source.random_weights:
        recipes = key_mapping.random_recipes(model)
    elif source.folder is None:
        recipes = key_mapping.own_recipes(model)
    else:
        recipes = key_mapping.checkpoint_recipes(model, checkpoint, used)
    gm.meta["loaded"] = set(recipes)  # a pass must not take these for constants
    files = {getattr(sys.modules.get(type(module).__module__), "__file__", None) or "" for module in model.modules()}
    return Exported(gm, {name: recipes[name] for name in used if name in recipes}, info, length, files, encoder)


def _position_rows(gm: GraphModule, ids: Node, positions: Node) -> int:
    """The most positions that fit in every table that is looked up by position, perhaps after an offset."""
    line, rows = torch.arange(_EXAMPLE_TOKENS), sys.maxsize
    for node in calls(gm, aten.embedding, aten.index_select, aten.index):
        table, args = args_of(node)[0], arguments(node)
        index: Any = args.get("indices", args.get("index"))
        index = index[0] if isinstance(index, list) and len(index) == 1 else index
        if not is_static(table) or not is_tensor(index) or numel(index) != numel(ids):
            continue
        if any(is_tensor(x) and val(x).is_floating_point() for x in ancestors([index], _is_no_size)):
            continue
        for token in (3, 4):  # one of them is no padding, which some models do not count
            given = {ids: torch.full((1, _EXAMPLE_TOKENS), token), positions: line[None]}
            if len(offsets := (evaluate_at(index, _EXAMPLE_TOKENS, given).flatten() - line).unique()) == 1:
                rows = min(rows, val(table).shape[args.get("dim", 0)] - int(offsets))
    return rows


def _is_no_size(node: Node) -> bool:
    return not isinstance(val(node), torch.SymInt)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.add_module(_ROOT, model)
        self.passes_positions = True
        self.branches = Branches()

    def forward(self, input_ids: Tensor, position_ids: Tensor | None) -> Tensor:
        # Without a mask, transformers looks for packed sequences in the positions.
        mask = torch.ones_like(input_ids)
        model = self.get_submodule(_ROOT)
        if position_ids is not None:  # one length, also where the model ignores its positions
            torch._check(position_ids.shape[1] == input_ids.shape[1])
        position_ids = position_ids if self.passes_positions else None
        with LeanTracing(), EveryExpert(), self.branches.watching(model, input_ids.shape[1]):
            return model(input_ids=input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False).logits


class _LogitsAfterEncoder(_Logits):
    def forward(  # type: ignore[override]
        self, input_ids: Tensor, position_ids: Tensor, encoder_input: Tensor, encoder_positions: Tensor | None = None
    ) -> Tensor:
        model = self.get_submodule(_ROOT)
        torch._check(position_ids.shape[1] == input_ids.shape[1])
        if encoder_positions is not None:
            torch._check(encoder_positions.shape[1] == encoder_input.shape[1])
        with LeanTracing(), EveryExpert(), AlwaysClamp(), self.branches.watching(model, input_ids.shape[1]):
            return seq2seq.logits_of(model, input_ids, encoder_input)


@contextmanager
def _quiet_export() -> Iterator[None]:
    """A failed export prints the partial graph and pages of advice; our refusal says what matters."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def _trace(model: Any, length: int, encoder: EncoderInfo | None) -> tuple[GraphModule, Branches]:
    wrapper = _LogitsAfterEncoder(model) if encoder else _Logits(model)
    inputs = [(torch.full((1, _EXAMPLE_TOKENS), 3), 1), (torch.arange(_EXAMPLE_TOKENS)[None], 1)]
    inputs += seq2seq.example_inputs(encoder) if encoder else []
    example, dynamic = tuple(x for x, _ in inputs), tuple({axis: torch.export.Dim.DYNAMIC} for _, axis in inputs)
    with interfaces.tracing(model), torch.no_grad():
        try:
            with _quiet_export():
                program = torch.export.export(wrapper, example, dynamic_shapes=dynamic)
                if not encoder and not _counts_from_zero(wrapper, *example):
                    wrapper.passes_positions, wrapper.branches = False, Branches()
                    program = torch.export.export(wrapper, example, dynamic_shapes=dynamic)
                gm = _unwrapped(program.module(check_guards=False))
        except AutoDeployError:
            raise
        except Exception as error:
            raise UnsupportedModelError(f"Cannot export this model: {_culprit(error, wrapper.branches)}.") from error

    inline_grad_regions(gm)
    resolve_masks(gm, length)
    interfaces.require_weights_unread(gm)
    gm.recompile()
    return gm, wrapper.branches


def _culprit(error: Exception, branches: Branches) -> str:
    """The innermost model code that was running, and what went wrong."""
    if "Constraints violated" in str(error):
        return f"{branches.fixed_by or 'its graph'} depends on the number of tokens, as a Python loop over them does"
    place, line, trace = "its forward", "", error.__traceback__
    while trace is not None:
        if isinstance(module := trace.tb_frame.f_locals.get("self"), nn.Module):
            place = type(module).__name__
            line = linecache.getline(trace.tb_frame.f_code.co_filename, trace.tb_lineno).strip()
        trace = trace.tb_next
    if "Couldn't swap" in str(error):
        return "it converts its own weights while it runs"
    if "DataDependent" in type(error).__name__:
        return f"{place} branches on the values of a tensor" + f", at `{line}`" * bool(line)
    return f"in {place}, {first_line(error).rstrip('.')}"


def _unwrapped(module: GraphModule) -> GraphModule:
    """The same graph with plain inputs and one output, and with the model's own names for modules and weights."""
    graph, attributes = module.graph, {}
    graph.set_codegen(CodeGen())
    output = graph.output_node()
    output.args = (output.args[0][0],)  # type: ignore[index]
    for node in list(graph.nodes):
        if node.op == "get_attr" and not node.users:
            graph.erase_node(node)
        elif node.op == "get_attr":
            value, node.target = attribute(module, node), str(node.target).removeprefix(f"{_ROOT}.")
            attributes[node.target] = value
        elif stack := node.meta.get("nn_module_stack"):
            paths = {key: (path.removeprefix(_ROOT).lstrip("."), kind) for key, (path, kind) in stack.items()}
            node.meta["nn_module_stack"] = paths
    return _LazyGraphModule(attributes, graph)  # writes its code when it is run, rather than after every pass


class _SeenEnough(Exception):
    pass


class _Lookups(torch.overrides.TorchFunctionMode):
    """Collects what the model looks up or takes the cosine of, up to its first attention."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[list[Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is ops.head_major_attention or name in ("linear", "addmm", "softmax"):
            raise _SeenEnough
        if name in ("embedding", "cos"):
            self.seen.append(args[0].flatten().tolist())
        return func(*args, **(kwargs or {}))


def _counts_from_zero(wrapper: nn.Module, input_ids: Tensor, position_ids: Tensor) -> bool:
    """Some models count from elsewhere when they are given no positions, and were trained that way."""
    runs = []
    for positions in (position_ids, None):
        with suppress(_SeenEnough), _Lookups() as lookups:
            runs.append(lookups.seen)
            wrapper(input_ids, positions)
    return runs[0] == runs[1]
