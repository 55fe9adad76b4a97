"""A compiled model as one safetensors file: constants as tensors, and all else as JSON. Loading it runs no code."""

import dataclasses
import hashlib
import json
import operator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.fx import Graph, Node

from autodeploy.compile.model import CompiledModel, Spec
from autodeploy.custom_ops import CacheLayout, LayerCache
from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.frontend.info import ModelInfo
from autodeploy.weights.recipes import Constant, Derived, Form, Packed, Quantised, Random, Rows, Stored

_RECIPES = (Constant, Derived, Form, Packed, Quantised, Random, Rows, Stored)
_CLASSES = {c.__name__: c for c in (CompiledModel, CacheLayout, EncoderInfo, LayerCache, ModelInfo, *_RECIPES)}
_FUNCTIONS = {"getitem": operator.getitem, "mul": operator.mul}


def save(model: CompiledModel, path: Path) -> None:
    path.write_bytes(to_bytes(model))


def load(path: Path) -> CompiledModel:
    return from_bytes(path.read_bytes())


def to_bytes(model: CompiledModel) -> bytes:
    """Raises `TypeError` if the graphs hold anything but ops and plain values."""
    text = json.dumps(_encode(dataclasses.replace(model, constants={})))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in model.constants.items()}
    return safetensors.torch.save(tensors, {"model": text, "digest": _digest(text, tensors)})


def from_bytes(data: bytes) -> CompiledModel:
    tensors = safetensors.torch.load(data)
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]  # `load` drops it
    if metadata["digest"] != _digest(metadata["model"], tensors):
        raise ValueError("The compiled model is damaged.")
    return dataclasses.replace(_decode(json.loads(metadata["model"]), {}), constants=tensors)


def _digest(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encode(value: Any) -> Any:
    """A JSON scalar, or a list that starts with its kind."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Node):
        return ["node", value.name]
    if isinstance(value, Graph):
        fields = ((n.op, n.target, n.args, dict(n.kwargs), n.name, n.meta.get("spec")) for n in value.nodes)
        return ["graph", *map(_encode, fields)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_encode, value)]
    if isinstance(value, dict):
        return ["dict", *map(_encode, value.items())]
    if type(value) in _CLASSES.values():
        return [type(value).__name__, *(_encode(getattr(value, field.name)) for field in dataclasses.fields(value))]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, torch._ops.OpOverload) and value.namespace in ("aten", "autodeploy"):
        return ["op", *str(value).split(".")]
    if value in _FUNCTIONS.values():
        return ["function", value.__name__]
    raise TypeError(f"{value!r} cannot be saved")


def _decode(value: Any, nodes: dict[str, Node]) -> Any:
    if not isinstance(value, list):
        return value
    kind, *items = value
    if kind == "graph":
        graph, nodes = Graph(), {}
        for item in items:
            *definition, name, spec = _decode(item, nodes)
            nodes[name] = graph.create_node(*definition, name=name)  # type: ignore[misc]
            nodes[name].meta = {"spec": Spec(*spec)} if spec else {}
        return graph
    items = [_decode(item, nodes) for item in items]
    if kind in _CLASSES:
        return _CLASSES[kind](*items)
    if kind in ("list", "tuple", "dict"):
        return {"list": list, "tuple": tuple, "dict": dict}[kind](items)
    if kind == "op":
        return operator.attrgetter(".".join(items))(torch.ops)
    return {"node": nodes.get, "torch": vars(torch).get, "device": torch.device, "function": _FUNCTIONS.get}[kind](
        items[0]
    )  # type: ignore
