"""Export takes it for granted that there are several tokens, so it never sees code that treats one differently."""

from contextlib import suppress
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from autodeploy.custom_ops.cross import EncoderInfo
from autodeploy.errors import UnsupportedModelError
from autodeploy.frontend import interfaces, seq2seq
from autodeploy.frontend.overflow import AlwaysClamp


class _Calls(torch.overrides.TorchFunctionMode):
    """Collects the functions that yield tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) or func is torch.Tensor.__setitem__:
            self.names.append(getattr(func, "__name__", ""))
        return result


def _calls(model: Any, encoder: EncoderInfo | None, length: int) -> list[str]:
    with interfaces.tracing(model), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        ids, positions = torch.full((1, length), 3), torch.arange(length)[None]
        with suppress(Exception), _Calls() as calls:  # a failure at one length alone is a difference too
            if encoder:
                with AlwaysClamp():
                    features = torch.zeros(1, *encoder.features or (), dtype=encoder.dtype)
                    seq2seq.logits_of(model, ids, features if encoder.features else ids)
            else:
                model(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False)
    return calls.names


def require_same_code_for_one_token(model: Any, encoder: EncoderInfo | None) -> None:
    """Hooks often test the length, to tell the prompt from the output."""
    if _calls(model, encoder, 1) != _calls(model, encoder, 7):
        raise UnsupportedModelError(
            "Cannot compile this model: its code, or a hook on it, takes another path for a single token. "
            "Prompts and outputs share one batch, so every token must be treated alike."
        )
