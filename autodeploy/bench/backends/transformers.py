"""The `transformers` backend: continuous batching where FlashAttention makes it pay, and padded batches elsewhere."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import torch
import transformers
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from autodeploy.bench.backends.continuous import ContinuousBatches
from autodeploy.bench.backends.device import device_name, dtype_name
from autodeploy.bench.backends.padded import PaddedBatches
from autodeploy.bench.options import translate
from autodeploy.bench.protocol import Chunk, Facts, Request, Setup
from autodeploy.errors import OptionError
from autodeploy.options import Options
from autodeploy.validation import choice

_SHARED = ("device", "dtype", "revision", "trust_remote_code", "model_kwargs", "tokenizer", "skip_tokenizer_init")
_SIZES = ("max_batch_size", "max_num_tokens", "max_seq_len", "tensor_parallel_size", "moe_expert_parallel_size")
_CACHE = {"kv_cache_config.free_gpu_memory_fraction": "memory_fraction", "kv_cache_config.enable_block_reuse": "reuse"}


class TransformersBackend:
    def __init__(self, setup: Setup) -> None:
        given = translate("transformers", setup.options, (*_SHARED, *_SIZES, "batching", "attn_implementation"), _CACHE)
        if given.get("reuse"):
            raise OptionError("The transformers backend cannot honour enable_block_reuse.")
        # The engine's own checks and defaults, so that both run on the same device and in the same dtype.
        options = Options(**{name: given[name] for name in (*_SHARED, *_SIZES) if name in given})
        if options.mesh.world_size > 1:
            raise OptionError("The transformers backend runs on one device, so it cannot honour --tp or --ep.")
        started, self._eos_id, self._tokenizer = time.perf_counter(), setup.eos_id, None
        if setup.detokenize:
            source = options.tokenizer or setup.path
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **_hub_options(options))
        tokenizer_s, model = time.perf_counter() - started, _load(setup, options, given.get("attn_implementation"))
        phases = {"Load the tokenizer": tokenizer_s, "Load the model": time.perf_counter() - started - tokenizer_s}
        batching = choice("batching", given.get("batching") or _fastest(model), ("continuous", "padded"))
        if batching == "continuous" and model.config.is_encoder_decoder:
            raise OptionError("transformers cannot batch an encoder-decoder model continuously. Drop batching.")
        if batching == "padded" and "memory_fraction" in given:
            raise OptionError("transformers' padded batches have no cache pool. Bound them with --max_num_tokens.")
        self._batches = (ContinuousBatches if batching == "continuous" else PaddedBatches)(model, setup, given)
        self.facts = Facts(
            version=transformers.__version__,
            device=device_name(options.device),
            dtype=dtype_name(model.dtype),
            kv_cache_dtype=dtype_name(model.dtype),
            quantization=getattr(getattr(model.config, "quantization_config", None), "quant_method", None),
            random_weights=setup.random_weights,
            max_batch_size=self._batches.max_batch_size,
            max_num_tokens=self._batches.max_num_tokens,
            kv_cache_fraction=given.get("memory_fraction"),
            prefix_reuse=False,
            scheduling_policy="fifo",
            settings={"batching": batching, "attn_implementation": model.config._attn_implementation},
            startup_s=phases,
        )

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._batches.tokens(request)) as stream:
            async for ids in stream:
                text = self._tokenizer.decode(ids) if self._tokenizer else ""
                yield Chunk(len(ids), ids, text, stopped=self._eos_id in ids[-1:])

    def close(self) -> None:
        self._batches.close()


def _hub_options(options: Options) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _load(setup: Setup, options: Options, attention: str | None) -> Any:
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(setup.path, **_hub_options(options), **options.model_kwargs)
    shared = {"dtype": options.dtype or config.dtype, "attn_implementation": attention}
    # As a causal LM, a model with an encoder would be its decoder alone.
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not setup.random_weights:
        return kind.from_pretrained(
            setup.path, config=config, device_map=options.device, **shared, **_hub_options(options)
        )
    with torch.device(options.device):
        return kind.from_config(config, trust_remote_code=options.trust_remote_code, **shared).eval()


def _fastest(model: Any) -> str:
    """Without FlashAttention, continuous batching scores each query against the keys of every request."""
    flash = model.device.type == "cuda" and (is_flash_attn_3_available() or is_flash_attn_2_available())
    suits = model._supports_flash_attn and model.dtype != torch.float32 and not model.config.is_encoder_decoder
    return "continuous" if flash and suits else "padded"
