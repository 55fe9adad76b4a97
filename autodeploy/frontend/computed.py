"""Parameters that a model computes for itself, such as a table of sines, and that its checkpoints may leave out."""

import re
from typing import Any

import torch
from torch import nn

from autodeploy.frontend import key_mapping
from autodeploy.weights.checkpoint import Checkpoint


def compute_absent(model: Any, checkpoint: Checkpoint) -> None:
    """Make each a constant, with the value that `from_pretrained` would give it. One that is random stays missing."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    optional = [name for name, _ in model.named_parameters() if any(re.search(x, name) for x in patterns)]
    present = key_mapping.checkpoint_recipes(model, checkpoint, ()) if optional else {}
    for name in (name for name in optional if name not in present):
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if len(list(module.parameters())) > 1:
            continue
        value, again = _initialised(model, module, leaf), _initialised(model, module, leaf)
        if torch.equal(value, again) and value.unique().numel() > 1:
            delattr(module, leaf)
            module.register_buffer(leaf, value, persistent=False)


@torch.no_grad()
def _initialised(model: Any, module: nn.Module, leaf: str) -> torch.Tensor:
    stand_in = getattr(module, leaf)
    setattr(module, leaf, value := nn.Parameter(torch.full_like(stand_in, torch.nan), requires_grad=False))
    model._init_weights(module)
    setattr(module, leaf, stand_in)
    return value.data
