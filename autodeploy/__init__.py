"""Compile a Hugging Face model id into a fast inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autodeploy.audio.handle import TranscriptionHandle
    from autodeploy.audio.transcript import Segment, Transcript
    from autodeploy.errors import (
        AudioError,
        AutoDeployError,
        EngineError,
        ModelLoadError,
        NotEnoughMemoryError,
        OptionError,
        UnsupportedModelError,
    )
    from autodeploy.frontend.export import export
    from autodeploy.llm import LLM
    from autodeploy.options import CudaGraphConfig, KvCacheConfig, SpeculativeConfig
    from autodeploy.runtime.guided import GuidedDecodingParams
    from autodeploy.runtime.handle import RequestHandle
    from autodeploy.runtime.outputs import CompletionOutput, Logprob, RequestOutput
    from autodeploy.runtime.params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AudioError",
    "AutoDeployError",
    "CompletionOutput",
    "CudaGraphConfig",
    "EngineError",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "Logprob",
    "ModelLoadError",
    "NotEnoughMemoryError",
    "OptionError",
    "RequestHandle",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "SpeculativeConfig",
    "Transcript",
    "TranscriptionHandle",
    "UnsupportedModelError",
    "export",
]

# Resolved on first use: `autodeploy --help` and `import autodeploy.transforms` must not pay for the engine.
_HOMES = {
    "LLM": "llm",
    "SamplingParams": "runtime.params",
    "GuidedDecodingParams": "runtime.guided",
    "RequestHandle": "runtime.handle",
    "TranscriptionHandle": "audio.handle",
    "export": "frontend.export",
    **dict.fromkeys(["CudaGraphConfig", "KvCacheConfig", "SpeculativeConfig"], "options"),
    **dict.fromkeys(["AudioError", "NotEnoughMemoryError", "OptionError"], "errors"),
    **dict.fromkeys(["Segment", "Transcript"], "audio.transcript"),
    **dict.fromkeys(["CompletionOutput", "Logprob", "RequestOutput"], "runtime.outputs"),
    **dict.fromkeys(["AutoDeployError", "EngineError", "ModelLoadError", "UnsupportedModelError"], "errors"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autodeploy' has no attribute {name!r}")
    return getattr(import_module(f"autodeploy.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
