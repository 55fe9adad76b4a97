"""The options of `LLM`: their names, checks and defaults. docs/api.md describes each."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autodeploy.compile.model import Mesh
from autodeploy.errors import OptionError
from autodeploy.runtime.config import Limits
from autodeploy.runtime.graphs import batch_sizes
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
MAX_DRAFT_LEN = 32
MAX_DRAFTING_BATCH_SIZE = 128
_FLAGS = (
    "skip_tokenizer_init",
    "trust_remote_code",
    "skip_loading_weights",
    "verify_passes",
    "compile_cache",
    "verbose",
)


@dataclass
class KvCacheConfig:
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    tokens_per_block: int = 16
    enable_block_reuse: bool = True
    dtype: str = "auto"

    def __post_init__(self) -> None:
        number("free_gpu_memory_fraction", self.free_gpu_memory_fraction, 0, 1, above_low=True)
        self.tokens_per_block = integer("tokens_per_block", self.tokens_per_block, 1, 1024)
        flag("enable_block_reuse", self.enable_block_reuse)
        if self.max_tokens is not None:
            self.max_tokens = integer("The cache's max_tokens", self.max_tokens, self.tokens_per_block)
        choice("cache dtype", self.dtype, ("auto", "fp8"))


@dataclass
class CudaGraphConfig:
    batch_sizes: list[int] | None = None
    max_batch_size: int | None = None
    enable_padding: bool = True

    def __post_init__(self) -> None:
        if not flag("enable_padding", self.enable_padding):
            raise OptionError("enable_padding=False is not supported: every step is padded to a graph's size.")

    def sizes(self, limit: int) -> list[int]:
        """Larger batches still replay a graph: that of the next token count."""
        if self.max_batch_size is not None:
            limit = min(limit, integer("The graphs' max_batch_size", self.max_batch_size, 1))
        if self.batch_sizes is None:
            return batch_sizes(limit)
        if not isinstance(self.batch_sizes, list | tuple) or not self.batch_sizes:
            raise OptionError(f"batch_sizes must be a list of integers, not {self.batch_sizes!r}.")
        return sorted({min(integer("A graph's batch size", size, 1), limit) for size in self.batch_sizes})


@dataclass
class SpeculativeConfig:
    decoding_type: str | None = None
    max_draft_len: int | None = None
    speculative_model: Any = None
    max_concurrency: int | None = None

    def __post_init__(self) -> None:
        if self.decoding_type is None:
            raise OptionError("speculative_config needs a decoding_type: 'NGram' or 'DraftTarget'.")
        has_model = choice("decoding_type", self.decoding_type, ("NGram", "DraftTarget")) == "DraftTarget"
        if has_model and not isinstance(self.speculative_model, str | os.PathLike | torch.nn.Module):
            raise OptionError(
                "'DraftTarget' needs a speculative_model: an id, a folder or a transformers model, "
                f"not {self.speculative_model!r:.60}."
            )
        if not has_model and self.speculative_model is not None:
            raise OptionError("'NGram' uses no speculative_model. Remove it, or use decoding_type 'DraftTarget'.")
        length = (5 if has_model else 7) if self.max_draft_len is None else self.max_draft_len
        self.max_draft_len = integer("max_draft_len", length, 1, MAX_DRAFT_LEN)
        if self.max_concurrency is not None:
            self.max_concurrency = integer("max_concurrency", self.max_concurrency, 1, MAX_DRAFTING_BATCH_SIZE)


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
        self.kv_cache_config = _section("kv_cache_config", self.kv_cache_config, KvCacheConfig)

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
        if "flashinfer" in kernels and not importlib.util.find_spec("flashinfer"):
            raise OptionError("FlashInfer is not installed. In the checkout, run: pip install '.[flashinfer]'")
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
            self.cuda_graph_config = _section("cuda_graph_config", self.cuda_graph_config, CudaGraphConfig)
            self.cuda_graph_config.sizes(self.max_batch_size)

    def _choose_speculation(self, on_gpu: bool) -> None:
        config = self.speculative_config = _section("speculative_config", self.speculative_config, SpeculativeConfig)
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


def _section(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, kind):
        return dataclasses.replace(value)
    if not isinstance(value := {} if value is None else value, Mapping):
        raise OptionError(f"{name} must be a dict or a {kind.__name__}, not {value!r:.60}.")
    require_known(f"{name} key", value, kind)
    return kind(**{key: item for key, item in value.items() if item is not None})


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
