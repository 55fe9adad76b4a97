"""Runs `torch.export` on a model, with a dynamic number of tokens, and says what stopped it if it fails."""

import linecache
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.graph import CodeGen

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import AutoDeployError, UnsupportedModelError, first_line
from autodeploy.frontend import interfaces, seq2seq
from autodeploy.frontend.branches import Branches
from autodeploy.frontend.lean import LeanTracing
from autodeploy.frontend.masks import resolve_masks
from autodeploy.frontend.overflow import AlwaysClamp
from autodeploy.frontend.routed import EveryExpert
from autodeploy.transforms.graph import (
    attribute,
)
from autodeploy.transforms.unwrap import inline_grad_regions

EXAMPLE_TOKENS = 7
_ROOT = "wrapped"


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


def trace(model: Any, length: int, encoder: EncoderInfo | None) -> tuple[GraphModule, Branches]:
    wrapper = _LogitsAfterEncoder(model) if encoder else _Logits(model)
    inputs = [(torch.full((1, EXAMPLE_TOKENS), 3), 1), (torch.arange(EXAMPLE_TOKENS)[None], 1)]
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
    place, line, frames = "its forward", "", error.__traceback__
    while frames is not None:
        if isinstance(module := frames.tb_frame.f_locals.get("self"), nn.Module):
            place = type(module).__name__
            line = linecache.getline(frames.tb_frame.f_code.co_filename, frames.tb_lineno).strip()
        frames = frames.tb_next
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
