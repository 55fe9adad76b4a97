"""The sets of kernels that `attn_backend` names."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from autodeploy import custom_ops as ops
from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops.quantised import FP8
from autodeploy.errors import UnsupportedModelError, first_line
from autodeploy.runtime.config import Limits, Planner

_log = logging.getLogger("autodeploy")


class Kernels:
    """The ops' torch references."""

    name = "torch"

    def refusal(self, node: Node) -> str | None:
        return None

    def implementation(self, op: Any) -> Callable[..., Any]:
        return ops.REFERENCES.get(op, torch.nn.functional.linear if op is torch.ops.aten.linear.default else op)

    def start(self, model: CompiledModel, limits: Limits) -> Planner | None:
        """Get ready to run `model`. Returns what must see each step first, if anything must."""
        return None


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        from autodeploy.custom_ops import triton

        self._triton = triton
        self.launcher = triton.Launcher(triton.Target.of(device), device)

    def refusal(self, node: Node) -> str | None:
        if node.target not in self._triton.KERNELS:
            return None
        return self._triton.unsupported(node.target, _specs(node), self.launcher.target)

    def implementation(self, op: Any) -> Callable[..., Any]:
        if op not in self._triton.KERNELS:
            return super().implementation(op)
        return functools.partial(self._triton.KERNELS[op], self.launcher)


class FlashInferKernels(TritonKernels):
    """Triton's, with FlashInfer for `everything` that `paged_attention` does, or else for long prompts."""

    def __init__(self, device: torch.device, everything: bool) -> None:
        from autodeploy.custom_ops import flashinfer

        super().__init__(device)
        self._flashinfer, self._device, self._everything = flashinfer, device, everything

    def refusal(self, node: Node) -> str | None:
        if node.target is ops.paged_attention and (reason := self._flashinfer.unsupported(_specs(node))):
            return reason
        return super().refusal(node)

    def implementation(self, op: Any) -> Callable[..., Any]:
        return self._attention if op is ops.paged_attention else super().implementation(op)

    def start(self, model: CompiledModel, limits: Limits) -> Planner:
        if not _attentions(model):
            raise UnsupportedModelError("This model has no layer that FlashInfer runs. Use attn_backend='triton'.")
        if model.cache_layout.dtype == FP8:
            raise UnsupportedModelError("The FP8 cache does not work with FlashInfer. Use attn_backend='triton'.")
        sizes = self._flashinfer.Sizes(limits.page_size, max(limits.padded_sizes) if limits.capture else 0)
        place = (self.launcher.target, self._device)
        self._planner = self._flashinfer.Planner(self._kinds(model), sizes, *place, self._everything)
        self._planner.load_modules()
        return self._planner

    def are_ready(self, model: CompiledModel) -> bool:
        return self._flashinfer.is_proven_release() and self._flashinfer.are_built(self._kinds(model))

    def _kinds(self, model: CompiledModel) -> list[Any]:
        return list(dict.fromkeys(self._flashinfer.Kind.of(_specs(node)) for node in _attentions(model)))

    def _attention(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        kind = self._flashinfer.Kind.of(_by_name(ops.paged_attention, args, kwargs))
        kernel = self._triton.KERNELS[ops.paged_attention]
        return kernel(self.launcher, *args, **kwargs, delegate=self._planner.delegates.get(kind))


def kernels_for(attn_backend: str, device: torch.device) -> Kernels:
    if "flashinfer" in attn_backend:
        return FlashInferKernels(device, everything=attn_backend == "flashinfer")
    return TritonKernels(device) if attn_backend == "triton" else Kernels()


def flashinfer_is_ready(model: CompiledModel, device: torch.device) -> bool:
    """Whether it would speed up this model's long prompts, with no wait for its compiler."""
    if not importlib.util.find_spec("flashinfer") or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    kernels, layers = FlashInferKernels(device, everything=False), _attentions(model)
    if not layers or model.cache_layout.dtype == FP8 or any(map(kernels.refusal, layers)):
        return False
    try:
        return kernels.are_ready(model)
    except Exception as error:  # the user did not ask for it, so a broken install must not stop the engine
        _log.warning("FlashInfer is installed but does not load, so long prompts use Triton: %s", first_line(error))
        return False


def _attentions(model: CompiledModel) -> list[Node]:
    return model.body.find_nodes(op="call_function", target=ops.paged_attention)


def _by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(_parameter_names(op), args, strict=False)) | kwargs


@functools.cache
def _parameter_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _specs(node: Node) -> dict[str, Any]:
    """A call's arguments, with a shape and a dtype for each tensor."""
    return map_arg(_by_name(node.target, node.args, node.kwargs), lambda x: x.meta.get("spec"))  # type: ignore[return-value]
