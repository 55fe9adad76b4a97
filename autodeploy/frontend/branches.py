"""Python that branches on the number of tokens is traced for one side only, and leaves a guard."""

import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import GraphModule

from autodeploy.errors import UnsupportedModelError
from autodeploy.transforms.encoders import counts_of, encoder_inputs
from autodeploy.transforms.graph import placeholders, val


class Branches:
    """Notes which module and line were running when each guard was made."""

    def __init__(self) -> None:
        self.places: list[str] = []
        """For each guard, in order."""
        self.fixed_by: str | None = None
        """The place that made the number of tokens a constant."""

    @contextmanager
    def watching(self, model: nn.Module, tokens: Any) -> Iterator[None]:
        if not isinstance(tokens, torch.SymInt):
            yield
            return
        stack = ["its forward"]
        size: Any = tokens.node

        def note(entering: str | None, *_: Any) -> None:
            new = [_place(stack[-1], guard) for guard in size.shape_env.guards[len(self.places) :]]
            self.places += new
            if size.expr.is_number and not self.fixed_by:
                self.fixed_by = new[-1] if new else stack[-1]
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

    def require_every_length(self, gm: GraphModule, length: int, encoder_length: int = 0) -> None:
        """`encoder_length` bounds the dynamic size of an encoder's input."""
        tokens = val(placeholders(gm.graph)[0]).shape[1].node
        limits = {tokens.expr: ("length", length - 1)}  # a sequence's last token is never an input
        for node in encoder_inputs(gm)[:1]:
            limits[counts_of(node).pop()] = ("encoder_length", encoder_length)
        names = {str(symbol): name for symbol, (name, _) in limits.items()}
        guards: dict[Any, str] = {}
        for index, guard in enumerate(tokens.shape_env.guards):
            if set() < (condition := tokens.shape_env.replace(guard.expr)).free_symbols <= limits.keys():
                guards.setdefault(condition, self.places[index] if index < len(self.places) else "its code")
        for guard, place in guards.items():
            symbols = [symbol for symbol in limits if guard.has(symbol)]
            lengths = (_some_lengths(guard, limits[x][1], 66 // len(symbols) ** 2) for x in symbols)
            for counts in itertools.product(*lengths):
                if not guard.subs(dict(zip(symbols, counts, strict=True))):
                    named = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard))
                    remedy = " If a lower max_seq_len satisfies it, set that." * guard.has(tokens.expr)
                    raise UnsupportedModelError(
                        f"Cannot compile this model: {place} takes another path unless {named}, which fails at a "
                        f"length of {' and '.join(map(str, counts))}.{remedy}"
                    )


def _place(module: str, guard: Any) -> str:
    """With the line, unless the guard arose inside an op. torch then blames one of our function modes."""
    frame = guard.sloc.framework_loc
    in_model = isinstance(frame, FrameSummary) and frame.line and frame.name != "__torch_function__"
    return f"{module}, at `{frame.line}`," if in_model else module


def _some_lengths(guard: Any, longest: int, dense: int) -> list[int]:
    """The shortest, the powers of two, the longest, and those around each number in the guard."""
    lengths = {*range(dense), *(2**power for power in range(longest.bit_length())), longest}
    lengths |= {abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-1, 0, 1)}
    return sorted(length for length in lengths if 1 < length <= longest)
