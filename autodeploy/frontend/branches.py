"""Python that branches on the number of tokens is traced for one side only, and leaves a guard."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.graph import placeholders, val


class Branches:
    """Notes which module was running when each guard was made."""

    def __init__(self) -> None:
        self.modules: list[str] = []
        """For each guard, in order."""
        self.fixed_by: str | None = None
        """The module that made the number of tokens a constant."""

    @contextmanager
    def watching(self, model: nn.Module, tokens: Any) -> Iterator[None]:
        if not isinstance(tokens, torch.SymInt):
            yield
            return
        stack = ["its forward"]
        size: Any = tokens.node

        def note(entering: str | None, *_: Any) -> None:
            self.modules += stack[-1:] * (len(size.shape_env.guards) - len(self.modules))
            self.fixed_by = self.fixed_by or (stack[-1] if size.expr.is_number else None)
            stack.append(entering) if entering else stack.pop()

        hooks = []
        for path, module in model.named_modules():
            hooks.append(module.register_forward_pre_hook(functools.partial(note, path or "its forward")))
            hooks.append(module.register_forward_hook(functools.partial(note, None)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def require_every_length(self, gm: GraphModule, length: int) -> None:
        tokens = val(placeholders(gm.graph)[0]).shape[1].node
        guards: dict[Any, str] = {}
        for index, guard in enumerate(tokens.shape_env.guards):
            if (condition := tokens.shape_env.replace(guard.expr)).free_symbols == {tokens.expr}:
                guards.setdefault(condition, self.modules[index] if index < len(self.modules) else "its code")
        longest = length - 1  # a sequence's last token is never an input
        lengths = {*range(2, min(longest, 66)), *(2**power for power in range(1, longest.bit_length())), longest}
        for count in sorted(lengths - {0, 1}):
            if (broken := next((guard for guard in guards if not guard.subs(tokens.expr, count)), None)) is not None:
                raise UnsupportedModelError(
                    f"Cannot compile this model: {guards[broken]} takes another path unless "
                    f"{str(broken).replace(str(tokens.expr), 'length')}, which fails at a length of {count}. "
                    "If a lower max_seq_len satisfies it, set that."
                )
