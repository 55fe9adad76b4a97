"""Which attention layers FlashInfer can run, and which of its modules each needs."""

import importlib.metadata
import subprocess
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

_PROVEN_RELEASE = "0.6.18"
_HEAD_SIZES = (64, 128, 256)
_HANDLED = {"q", "k", "v", "k_cache", "v_cache", "step", "group", "scale", "window", "softcap"}
_APPLIED_BEFORE = {"cos_table", "sin_table", "interleaved", "q_norm", "k_norm", "norm_eps"}


class Kind(NamedTuple):
    """Layers of one kind share a plan."""

    group: int
    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    scale: float
    window: int | None
    softcap: float | None

    @staticmethod
    def of(args: dict[str, Any]) -> "Kind":
        """From the arguments of `paged_attention`. Tensors need only a shape and a dtype."""
        q, k = args["q"], args["k"]
        options = (args["scale"], args.get("window"), args.get("softcap"))
        return Kind(args["group"], q.shape[2], k.shape[2], q.shape[3], q.dtype, *options)


def unsupported(args: dict[str, Any]) -> str | None:
    kind, value_size = Kind.of(args), args["v"].shape[3]
    if kind.dtype not in (torch.bfloat16, torch.float16):
        return f"FlashInfer takes bfloat16 and float16, not {kind.dtype}"
    if kind.size not in _HEAD_SIZES or value_size != kind.size:
        return f"FlashInfer takes keys and values of one size among {_HEAD_SIZES}, not {kind.size} and {value_size}"
    if kind.scale <= 0:
        return f"FlashInfer takes a positive scale, not {kind.scale}"
    others = (name for name, value in args.items() if name not in _HANDLED | _APPLIED_BEFORE and value is not None)
    return next((f"our use of FlashInfer does not cover `{name}`" for name in others), None)


def is_proven_release() -> bool:
    """Whether the installed one has been compared with the reference. Its plans change much between releases."""
    return importlib.metadata.version("flashinfer-python").startswith(_PROVEN_RELEASE)


def are_built(kinds: Iterable[Kind]) -> bool:
    """Whether the Hopper modules for these layers would load without compiling."""
    from flashinfer.jit import gen_batch_prefill_module

    for dtype, size, *features in {(x.dtype, x.size, x.window is not None, bool(x.softcap)) for x in kinds}:
        module = gen_batch_prefill_module("fa3", dtype, dtype, dtype, torch.int32, size, size, 0, *features, False)
        if not (module.is_aot or (module.is_compiled and _is_current(module))):
            return False
    return True


def _is_current(module: Any) -> bool:
    """FlashInfer runs ninja on each load, which builds again if a path or a flag has changed."""
    module.write_ninja()
    command = ["ninja", "-n", "-C", str(module.build_dir), "-f", str(module.ninja_path)]
    return "no work to do" in subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
