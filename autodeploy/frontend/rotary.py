"""Rotary embeddings whose angles follow the sequence's length: `longrope` and `dynamic` scaling.

Their modules branch on the positions, so they do not export. Each gives way to tables that its own code has filled.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from autodeploy import custom_ops as ops
from autodeploy.errors import UnsupportedModelError, first_line
from autodeploy.frontend.edits import is_foreign


class _Scaled(NamedTuple):
    """One kind of layer of a rotary module."""

    module: Any
    layer_type: str | None
    kind: str

    @property
    def parameters(self) -> dict[str, Any]:
        parameters = self.module.config.rope_parameters
        return parameters if self.layer_type is None else parameters[self.layer_type]

    @property
    def switch(self) -> int:
        """The longest sequence that has the plain angles."""
        long = self.kind == "longrope"
        return self.parameters["original_max_position_embeddings"] if long else self.module.original_max_seq_len

    def run(self, positions: Tensor) -> list[Tensor]:
        """Cosines and sines, in float32, as the module gives them for a new sequence that ends at these positions."""
        fresh = copy.copy(self.module)
        fresh._buffers = dict(fresh._buffers)
        extra = () if self.layer_type is None else (self.layer_type,)
        type(fresh).forward(fresh, torch.zeros(1), positions[None, :1] * 0, *extra)  # forgets any longer sequence
        cos, sin = type(fresh).forward(fresh, torch.zeros(1), positions[None], *extra)
        assert cos.shape[:-1] == sin.shape[:-1] == (1, len(positions)), "it does not give a cosine and a sine"
        return [cos[0], sin[0]]


def _scaled(model: nn.Module) -> Iterator[_Scaled]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind in ("dynamic", "longrope") and not is_foreign(module.forward):
                yield _Scaled(module, layer_type, kind)


def stretched_context(model: nn.Module) -> int | None:
    """A config with `dynamic` scaling states the context before it is stretched."""
    lengths = (int(x.switch * x.parameters["factor"]) for x in _scaled(model) if x.kind == "dynamic")
    return min(lengths, default=None)


def _long_angles(tables: list[Tensor], switch: int, positions: Tensor) -> list[Tensor]:
    """`tables` have the plain angles of `switch` positions, and then the long ones from position 0."""
    rows = positions + switch * (ops.sequence_lengths(positions, switch, True) > switch)
    return [nn.functional.embedding(rows, table) for table in tables]


def _dynamic_angles(frequencies: Tensor, switch: int, positions: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    """`frequencies` has a line for each length from `switch` on."""
    lengths = ops.sequence_lengths(positions, switch, False) if lengths is None else lengths
    angles = positions[..., None].float() * nn.functional.embedding((lengths - switch).clamp(min=0), frequencies)
    return [angles.cos(), angles.sin()]


def _dynamic_frequencies(scaled: _Scaled, length: int) -> Tensor:
    """In the order of the module's columns, and checked against the module."""
    switch, lengths = scaled.switch, torch.arange(scaled.switch, length + 1)[:, None]
    function = ROPE_INIT_FUNCTIONS["dynamic"]
    distinct, _ = function(scaled.module.config, None, seq_len=lengths, layer_type=scaled.layer_type)
    turns = scaled.run(torch.tensor([1, length - 1]))[1][0].asin()
    frequencies = distinct[:, (turns[:, None] / distinct[-1]).log().abs().argmin(1)]
    for count in (switch, switch + 1, length):
        at = torch.tensor([min(7, count - 1), count - 1])
        ours, theirs = _dynamic_angles(frequencies, switch, at, torch.tensor(count)), scaled.run(at)
        # In float32, an angle is exact to a few parts in ten million.
        assert all(((a - b).abs() <= 1e-6 * (1 + at[:, None])).all() for a, b in zip(ours, theirs, strict=True))
    return frequencies


def _angles(scaled: _Scaled, length: int) -> Any:
    """A function from positions to cosines and sines, for inputs of up to `length` tokens."""
    plain = scaled.run(torch.arange(min(scaled.switch, length)))
    if length <= scaled.switch:
        return lambda positions: [nn.functional.embedding(positions, table) for table in plain]
    if scaled.kind == "dynamic":
        return functools.partial(_dynamic_angles, _dynamic_frequencies(scaled, length), scaled.switch)
    tables = [torch.cat(pair) for pair in zip(plain, scaled.run(torch.arange(length)), strict=True)]
    return functools.partial(_long_angles, tables, scaled.switch)


def _forward(
    module: Any, angles: dict[str | None, Any], x: Tensor, position_ids: Tensor, layer_type: Any = None
) -> Any:
    if layer_type not in angles:
        return type(module).forward(module, x, position_ids, layer_type)
    return tuple(part.to(x.dtype) for part in angles[layer_type](position_ids))


def tabulate_angles(model: nn.Module, max_seq_len: int) -> None:
    """Change `model`, which must be our own copy."""
    angles: dict[nn.Module, dict[str | None, Any]] = {}
    for scaled in _scaled(model):
        try:
            angles.setdefault(scaled.module, {})[scaled.layer_type] = _angles(scaled, max_seq_len)
        except Exception as error:
            raise UnsupportedModelError(
                f"Cannot compile this model: its {type(scaled.module).__name__} has a form of `{scaled.kind}` scaling "
                f"that is not supported ({first_line(error)})."
            ) from error
    for module, own in angles.items():
        module.forward = functools.partial(_forward, module, own)
