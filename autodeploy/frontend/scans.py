"""Our ops in place of the convolution and scan functions that transformers' recurrent layers call.

Those functions are where transformers plugs in kernel libraries, so every model spells their calls alike. They are no
public interface, so each use is checked against the function itself, on a small random case.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from autodeploy import custom_ops as ops
from autodeploy.errors import first_line
from autodeploy.frontend.patching import refuse, replacing

_UNIT_EPS = 1e-6
_PROBE_TOKENS = 9


def _conv(hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any) -> Tensor:
    fused = "silu" if activation in ("silu", "swish") else None
    weight = F.pad(weight, (1, 0)) if weight.shape[1] == 1 else weight  # so that it has a state
    out = ops.causal_conv(hidden_states.mT.to(weight.dtype), weight, bias, fused)
    return (ACT2FN[activation](out) if activation and not fused else out).to(hidden_states.dtype).mT


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool, **_: Any
) -> tuple[Tensor, None]:
    decay = g[..., None, None] if g.ndim == 3 else g[..., None, :]
    unit_eps, scale = _UNIT_EPS if use_qk_l2norm_in_kernel else None, query.shape[-1] ** -0.5
    return ops.recurrence(query, key, value, decay, beta[..., None], None, True, unit_eps, scale).to(query.dtype), None


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    **_: Any,
) -> Tensor:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    x = hidden_states.float() if hidden_states.dtype == torch.float16 else hidden_states  # the result may not fit
    out = ops.recurrence(C, B, x, (dt * A.float())[..., None, None], dt[..., None]).float()
    return out if D is None else out + D[..., None] * hidden_states.float()


def _mamba1(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    **_: Any,
) -> Tensor:
    x, dt = hidden_states.mT, dt.mT if delta_bias is None else dt.mT + delta_bias.to(dt.dtype)
    dt = (F.softplus(dt) if delta_softplus else dt)[:, :, None]
    out = ops.recurrence(C.mT[:, :, None], B.mT[:, :, None], x[:, :, None], dt[..., None], dt, A[None]).squeeze(2)
    out = out if D is None else out + x * D
    return (out if z is None else out * F.silu(z.mT)).mT


_DELTA = {"query": "1t24", "key": "1t24", "value": "1t23", "beta": "1t2"}
_STAND_INS: dict[str, tuple[Callable[..., Any], dict[str, str]]] = {  # with a small shape for each tensor argument
    "causal_conv1d_fn": (_conv, {"hidden_states": "13t", "weight": "34", "bias": "3"}),
    "torch_chunk_gated_delta_rule": (_delta_rule, _DELTA | {"g": "1t2"}),
    "chunk_kimi_delta_attention": (_delta_rule, _DELTA | {"g": "1t24"}),
    "mamba2_chunk_scan": (
        _mamba2,
        {"hidden_states": "1t43", "dt": "1t4", "A": "4", "B": "1t25", "C": "1t25", "D": "4", "dt_bias": "4"},
    ),
    "mamba_selective_scan": (
        _mamba1,
        {"hidden_states": "13t", "dt": "13t", "A": "34", "B": "14t", "C": "14t", "D": "3", "z": "13t"}
        | {"delta_bias": "3"},
    ),
}


@contextmanager
def standing_in(files: set[Any]) -> Iterator[None]:
    """Put our ops in place of the functions in these modelling files."""
    checks = {}

    def stand_in(name: str, original: Any, given: dict[str, Any]) -> Any:
        ours, shapes = _STAND_INS[name]
        tensors = [key for key, value in given.items() if isinstance(value, Tensor)]
        if unknown := [key for key in tensors if key not in shapes]:
            raise refuse(name, f"is given the tensor `{unknown[0]}`, which is not supported")
        options = {key: value for key, value in given.items() if key not in tensors}
        check = functools.partial(_require_equal, name, original, {key: shapes[key] for key in tensors}, options)
        checks[original, *tensors, repr(options)] = check
        return ours(**given)

    with replacing(files, _STAND_INS, stand_in):
        yield
    for check in checks.values():
        check()


def _require_equal(name: str, original: Callable[..., Any], shapes: dict[str, str], options: dict[str, Any]) -> None:
    generator, arguments = torch.Generator().manual_seed(0), dict(options)
    for key, sizes in shapes.items():
        noise = torch.randn([_PROBE_TOKENS if size == "t" else int(size) for size in sizes], generator=generator)
        arguments[key] = -noise.abs() if key in ("A", "g") else noise.sigmoid() if key in ("beta", "dt") else noise
    if "chunk_size" in arguments:
        arguments["chunk_size"] = 4
    try:
        torch.testing.assert_close(_STAND_INS[name][0](**arguments), original(**arguments), rtol=1e-4, atol=1e-4)
    except Exception as error:
        raise refuse(name, f"does not compute what is known by that name ({first_line(error)})") from error
