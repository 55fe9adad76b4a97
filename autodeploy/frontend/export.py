"""Exports a model, without its weights, to a graph with a dynamic number of tokens."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import AutoDeployError
from autodeploy.frontend import key_mapping, seq2seq
from autodeploy.frontend.computed import compute_absent
from autodeploy.frontend.edits import runs_foreign_code, source_files
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelInfo, ModelSource, open_weights
from autodeploy.frontend.isolation import isolated
from autodeploy.frontend.rotary import tabulate_angles
from autodeploy.frontend.single_token import require_same_code_for_one_token
from autodeploy.frontend.skeleton import build_skeleton, describe, quiet_transformers
from autodeploy.frontend.tracing import EXAMPLE_TOKENS, trace
from autodeploy.transforms.graph import (
    ancestors,
    args_of,
    arguments,
    aten,
    calls,
    is_static,
    is_tensor,
    numel,
    placeholders,
    val,
)
from autodeploy.transforms.probe import evaluate_at
from autodeploy.weights.checkpoint import Checkpoint
from autodeploy.weights.loading import load_weights
from autodeploy.weights.recipes import Recipe

DEFAULT_MAX_CONTEXT = 262_144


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
    """The source files that the graph came from."""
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


@isolated()
def export_source(source: ModelSource, checkpoint: Checkpoint, max_seq_len: int | None = None) -> Exported:
    with quiet_transformers():
        model = build_skeleton(source, checkpoint)
        if source.folder is not None and not source.random_weights:
            compute_absent(model, checkpoint)
        encoder = seq2seq.describe_encoder(model, source) if model.config.is_encoder_decoder else None
        info = describe(model, source)
        length = info.resolve_length(max_seq_len, DEFAULT_MAX_CONTEXT)
        tabulate_angles(model, max(length, EXAMPLE_TOKENS))
        gm, branches = trace(model, length, encoder)
        if encoder and not encoder.features:
            encoder = replace(encoder, length=min(encoder.length, _position_rows(gm, *placeholders(gm.graph)[2:])))
        if encoder:  # the embedding that transformers calls the model's may be the encoder's
            info = replace(info, vocab_size=seq2seq.decoder_vocab_size(gm, encoder))
        branches.require_every_length(gm, length, encoder.largest_size if encoder else 0)
        rows = _position_rows(gm, *placeholders(gm.graph)[:2])
        if rows < length:  # the config states no context, or too long a one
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
        recipes = key_mapping.checkpoint_recipes(model, checkpoint, used, lambda: _stated_names(source, checkpoint))
    gm.meta["loaded"] = set(recipes)  # a pass must not take these for constants
    recipes = {name: recipes[name] for name in used if name in recipes}
    return Exported(gm, recipes, info, length, source_files(model), encoder)


def _stated_names(source: ModelSource, checkpoint: Checkpoint) -> set[str]:
    """Those that the model has without `model_kwargs`. If these leave one no place, the user has switched it off."""
    if source.model_kwargs:
        with suppress(AutoDeployError), quiet_transformers():
            return set(build_skeleton(replace(source, model_kwargs={}), checkpoint).state_dict())
    return set()


def _position_rows(gm: GraphModule, ids: Node, positions: Node) -> int:
    """The most positions that fit in every table that is looked up by position, perhaps after an offset."""
    line, rows = torch.arange(EXAMPLE_TOKENS), sys.maxsize
    for node in calls(gm, aten.embedding, aten.index_select, aten.index):
        table, args = args_of(node)[0], arguments(node)
        index: Any = args.get("indices", args.get("index"))
        index = index[0] if isinstance(index, list) and len(index) == 1 else index
        if not is_static(table) or not is_tensor(index) or numel(index) != numel(ids):
            continue
        if any(is_tensor(x) and val(x).is_floating_point() for x in ancestors([index], _is_no_size)):
            continue
        for token in (3, 4):  # one of them is no padding, which some models do not count
            given = {ids: torch.full((1, EXAMPLE_TOKENS), token), positions: line[None]}
            if len(offsets := (evaluate_at(index, EXAMPLE_TOKENS, given).flatten() - line).unique()) == 1:
                rows = min(rows, val(table).shape[args.get("dim", 0)] - int(offsets))
    return rows


def _is_no_size(node: Node) -> bool:
    return not isinstance(val(node), torch.SymInt)
