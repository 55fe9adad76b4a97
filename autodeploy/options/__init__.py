"""The options of `LLM`: their names, checks and defaults. docs/api.md describes each."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autodeploy.compile.model import Mesh
from autodeploy.errors import OptionError
from autodeploy.extras import require_extra
from autodeploy.options.sections import CudaGraphConfig, KvCacheConfig, SpeculativeConfig, section
from autodeploy.runtime.config import Limits
from autodeploy.validation import choice, flag, integer, number, require_known

COMPILE_BACKENDS = ("torch-simple", "torch-compile", "torch-cudagraph", "torch-opt")
ATTN_BACKENDS = ("torch", "triton", "flashinfer", "triton+flashinfer")
DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16", "half"], torch.float16),
    **dict.fromkeys(["float32", "fp32", "float"], torch.float32),
}
MAX_BATCH_SIZE = 16_384
MAX_NUM_TOKENS = 262_144
MAX_SEQ_LEN = 2**24
MAX_WORLD_SIZE = 64
_FLAGS = (
    "skip_tokenizer_init",
    "trust_remote_code",
    "skip_loading_weights",
    "verify_passes",
    "compile_cache",
    "verbose",
)


@dataclass
class Options:
    """After construction, each field is checked, and each automatic choice that needs no model has been made."""

    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    revision: str | None = None
    model_kwargs: Any = None
    skip_loading_weights: bool = False
    device: Any = None
    dtype: Any = "auto"
    quantization: str | None = None
    max_batch_size: Any = None
    max_num_tokens: Any = None
    max_seq_len: int | None = None
    backend: str = "autodeploy"
    compile_backend: Any = None
    attn_backend: Any = None
    transforms: Any = None
    verify_passes: bool = False
    compile_cache: bool = True
    kv_cache_config: Any = field(default_factory=KvCacheConfig)
    cuda_graph_config: Any = None
    step_timeout_s: Any = None
    verbose: bool = True
    world_size: int | None = None
    tensor_parallel_size: int | None = None
    moe_expert_parallel_size: int | None = None
    distributed_backend: Any = None
    allreduce_strategy: str = "NCCL"
    rendezvous_timeout_s: float = 600.0
    speculative_config: Any = None
    guided_decoding_backend: str | None = None

    def __new__(cls, **options: Any) -> "Options":
        require_known("option", options, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in _FLAGS:
            flag(name, getattr(self, name))
        if not isinstance(self.revision, str | None):
            raise OptionError(f"revision must be a branch, tag or commit as text, not {self.revision!r:.60}.")
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise OptionError("skip_tokenizer_init would ignore the given tokenizer. Set only one of them.")
        choice("backend", self.backend, ("autodeploy", "_autodeploy", "pytorch"))
        if self.quantization is not None:
            choice("quantization", self.quantization, ("fp8",))
        if self.guided_decoding_backend is not None:
            choice("guided_decoding_backend", self.guided_decoding_backend, ("llguidance",))
            require_extra("guided", "Structured output", "llguidance")
        self.model_kwargs = {} if self.model_kwargs is None else self.model_kwargs
        if not isinstance(self.model_kwargs, Mapping):
            raise OptionError(f"model_kwargs must be a dict of config fields, not {self.model_kwargs!r:.60}.")
        self.device = _device(self.device)
        on_gpu = self.device.type == "cuda"
        if self.dtype not in (None, "auto", *DTYPES.values()):
            self.dtype = DTYPES[choice("dtype", str(self.dtype).removeprefix("torch."), DTYPES)]
        elif not isinstance(self.dtype, torch.dtype):
            self.dtype = None if on_gpu else torch.float32
        self._choose_sizes(on_gpu)
        self._choose_ranks(on_gpu)
        self._choose_backends(on_gpu)
        if self.speculative_config is not None:
            self._choose_speculation(on_gpu)

    def _choose_sizes(self, on_gpu: bool) -> None:
        def given(name: str, default: Any, high: int) -> Any:
            return default if getattr(self, name) is None else integer(name, getattr(self, name), 1, high)

        self.max_batch_size = given("max_batch_size", 512 if on_gpu else 64, MAX_BATCH_SIZE)
        self.max_num_tokens = given(
            "max_num_tokens", max(8192 if on_gpu else 1024, self.max_batch_size), MAX_NUM_TOKENS
        )
        self.max_seq_len = (
            None if self.max_seq_len is None else integer("max_seq_len", self.max_seq_len, 2, MAX_SEQ_LEN)
        )
        timeout_s = (120 if on_gpu else 3600) if self.step_timeout_s is None else self.step_timeout_s
        self.step_timeout_s = number("step_timeout_s", timeout_s, 0, 1e9, above_low=True)
        self.kv_cache_config = section("kv_cache_config", self.kv_cache_config, KvCacheConfig)

    def _choose_ranks(self, on_gpu: bool) -> None:
        """As in TensorRT-LLM, the sets of ranks that experts are dealt to lie within the tensor-parallel ranks."""
        world, tp, ep = (
            None if getattr(self, name) is None else max(integer(name, getattr(self, name), 0, MAX_WORLD_SIZE), 1)
            for name in ("world_size", "tensor_parallel_size", "moe_expert_parallel_size")
        )
        ep = ep or 1
        only_experts = tp == 1 and ep > 1
        world = world or (ep if only_experts else tp or ep)
        if world != (ep if only_experts else tp or world):
            raise OptionError(
                f"world_size={world} does not agree with tensor_parallel_size={tp}, which counts all the ranks. "
                "Set only one of them."
            )
        if world % ep:
            raise OptionError(f"moe_expert_parallel_size={ep} must divide the number of ranks, {world}.")
        self.world_size, self.tensor_parallel_size, self.moe_expert_parallel_size = world, tp or world, ep
        self.rendezvous_timeout_s = number("rendezvous_timeout_s", self.rendezvous_timeout_s, 0, 1e6, above_low=True)
        backend = self.distributed_backend or ("nccl" if on_gpu else "gloo")
        self.distributed_backend = choice("distributed_backend", backend, ("nccl", "gloo"))
        if backend == "nccl" and not on_gpu:
            raise OptionError("distributed_backend='nccl' needs CUDA devices. Use 'gloo'.")
        choice("allreduce_strategy", self.allreduce_strategy, ("NCCL", "AUTO", "SYMM_MEM"))
        if self.allreduce_strategy == "SYMM_MEM" and (backend != "nccl" or self.attn_backend == "torch" or world > 8):
            raise OptionError("allreduce_strategy='SYMM_MEM' needs NCCL, the Triton kernels and at most 8 GPUs.")
        self.mesh = Mesh(world, ep, only_experts, self.allreduce_strategy == "SYMM_MEM") if world > 1 else Mesh()

    def _choose_backends(self, on_gpu: bool) -> None:
        self.may_add_flashinfer = on_gpu and self.attn_backend is None and self.world_size == 1
        kernels = self.attn_backend or ("triton" if on_gpu else "torch")
        self.attn_backend = choice("attn_backend", kernels, ATTN_BACKENDS)
        if "flashinfer" in kernels and not on_gpu:
            raise OptionError(f"attn_backend={kernels!r} needs a CUDA device. Use 'torch'.")
        if "flashinfer" in kernels:
            require_extra("flashinfer", f"attn_backend={kernels!r}", "flashinfer")
        if kernels == "triton" and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
            raise OptionError("attn_backend='triton' needs a CUDA device. Use 'torch'.")
        can_capture = on_gpu and kernels != "torch"
        over_gloo = self.mesh.world_size > 1 and self.distributed_backend == "gloo"
        backend = self.compile_backend or ("torch-opt" if can_capture and not over_gloo else "torch-simple")
        self.compile_backend = choice("compile_backend", backend, COMPILE_BACKENDS)
        if self.uses_graphs and can_capture and over_gloo:
            raise OptionError("CUDA graphs cannot capture gloo's collectives. Use 'torch-simple' or 'torch-compile'.")
        if self.uses_graphs and not can_capture:
            raise OptionError(
                f"compile_backend={backend!r} captures CUDA graphs, which needs a CUDA device and "
                "an attn_backend other than 'torch'. Use 'torch-simple' or 'torch-compile'."
            )
        if self.uses_graphs or self.cuda_graph_config is not None:
            self.cuda_graph_config = section("cuda_graph_config", self.cuda_graph_config, CudaGraphConfig)
            self.cuda_graph_config.sizes(self.max_batch_size)

    def _choose_speculation(self, on_gpu: bool) -> None:
        config = self.speculative_config = section("speculative_config", self.speculative_config, SpeculativeConfig)
        config.max_concurrency = min(config.max_concurrency or (32 if on_gpu else 8), self.max_batch_size)
        if self.max_num_tokens < 2:
            raise OptionError("speculative_config needs a max_num_tokens of at least 2: a token and a draft.")
        if self.attn_backend == "flashinfer":
            raise OptionError(
                "speculative_config cannot be used with attn_backend='flashinfer', whose steps with drafts cannot be "
                "captured. Use 'triton+flashinfer' or 'triton'."
            )

    @property
    def where(self) -> str:
        return f"{self.device}, {self.world_size} ranks" if self.mesh.world_size > 1 else str(self.device)

    @property
    def uses_graphs(self) -> bool:
        return self.compile_backend in ("torch-cudagraph", "torch-opt")

    @property
    def uses_compile(self) -> bool:
        return self.compile_backend in ("torch-compile", "torch-opt")

    def limits(self, max_seq_len: int) -> Limits:
        """With a `cuda_graph_config`, steps are padded and overlapped as on a GPU, whether or not they are captured."""
        graphs, cache, drafts = self.cuda_graph_config, self.kv_cache_config, self.speculative_config
        return Limits(
            max_batch_size=self.max_batch_size,
            max_num_tokens=self.max_num_tokens,
            max_seq_len=max_seq_len,
            page_size=cache.tokens_per_block,
            reuse_prefixes=cache.enable_block_reuse,
            step_timeout_s=self.step_timeout_s,
            overlap=self.device.type == "cuda" or graphs is not None,
            padded_sizes=graphs.sizes(min(self.max_batch_size, self.max_num_tokens)) if graphs else (),
            capture=self.uses_graphs,
            max_draft_len=drafts.max_draft_len if drafts else 0,
            max_drafting_batch_size=drafts.max_concurrency if drafts else 0,
        )


def _device(name: Any) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise OptionError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise OptionError(f"There is no device {name}: torch sees {count} CUDA devices. Use device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
