"""Models in float16 test whether any activation overflowed, and then clamp them all to just inside the type's range.

The test would mix the tokens of a batch. The clamp alone does not, and without an overflow it changes only values in
the top 2% of the range. So the test is answered with yes, once it is seen to lead to nothing but that clamp.
"""

from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import UnsupportedModelError

_LEAST_BOUND = 0.98 * torch.finfo(torch.float16).max
_TESTS = {"isinf": "any", "isnan": "any", "isfinite": "all"}


def _are_wide(bounds: tuple[Any, ...]) -> bool:
    return len(bounds) == 2 and all(isinstance(bound, float) and abs(bound) >= _LEAST_BOUND for bound in bounds)


class AlwaysClamp(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._tested: Tensor | None = None
        self._flags: tuple[Tensor | None, str] = (None, "")
        self._answer: tuple[Tensor | None, bool] = (None, False)
        self._must_clamp = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first: Any = args[0] if args else ()
        if first is self._answer[0] and (name == "__bool__" or (name == "where" and _are_wide(args[1:]))):
            self._must_clamp = True
            return self._answer[1] if name == "__bool__" else args[1 if self._answer[1] else 2]
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if self._must_clamp:
            self._require_clamp(name, first, *args[1:], **kwargs)
        elif name in _TESTS and first.dtype == torch.float16:
            self._tested, self._flags = first, (result, _TESTS[name])
        elif first is self._flags[0] and name == self._flags[1] and not result.ndim:
            self._answer = (result, name == "any")
        return result

    def _require_clamp(self, name: str, x: Any, *bounds: Any, **named: Any) -> None:
        bounds = (*bounds, *named.values())
        if name != "clamp" or x is not self._tested or not _are_wide(bounds) or bounds[0] != -bounds[1]:
            raise UnsupportedModelError(
                "Cannot compile this model: in float16 it looks for an overflow, and then does more than clamp it. "
                "Use bfloat16 or float32."
            )
        self._must_clamp = False
