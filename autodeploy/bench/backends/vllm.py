"""The `vllm` backend, written against the source of vLLM 0.26.0."""

import dataclasses
import itertools
import os
from collections.abc import AsyncGenerator
from typing import Any

import torch
import vllm
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from autodeploy.bench.backends.device import device_name, dtype_name
from autodeploy.bench.options import translate
from autodeploy.bench.protocol import Chunk, Facts, Request, Setup
from autodeploy.errors import OptionError

_NAMES = {
    "max_batch_size": "max_num_seqs",
    "max_num_tokens": "max_num_batched_tokens",
    "max_seq_len": "max_model_len",
    "model_kwargs": "hf_overrides",
    "world_size": "tensor_parallel_size",
    "moe_expert_parallel_size": "ep_size",
    "kv_cache_config.free_gpu_memory_fraction": "gpu_memory_utilization",
    "kv_cache_config.enable_block_reuse": "enable_prefix_caching",
    "kv_cache_config.tokens_per_block": "block_size",
    "kv_cache_config.dtype": "kv_cache_dtype",
}


class VllmBackend:
    def __init__(self, setup: Setup) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # The context picks the default batch limits. This one gives those of `vllm.LLM`, the largest.
        arguments, context = vllm.AsyncEngineArgs(**_arguments(setup)), UsageContext.LLM_CLASS
        self._engine = vllm.AsyncLLMEngine.from_engine_args(arguments, usage_context=context)
        self._setup, self._ids = setup, itertools.count()
        self.facts = _facts(self._engine.vllm_config)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        setup = self._setup
        params = vllm.SamplingParams(
            max_tokens=request.output_tokens,
            temperature=0.0,
            ignore_eos=True,
            stop_token_ids=[setup.eos_id] if setup.eos_id >= 0 else None,
            detokenize=setup.detokenize,
            output_kind=RequestOutputKind.DELTA if setup.streaming else RequestOutputKind.FINAL_ONLY,
        )
        async for result in self._engine.generate(tokens_input(request.input_ids), params, str(next(self._ids))):
            output = result.outputs[0]
            stopped = setup.eos_id >= 0 and output.finish_reason == "stop"
            yield Chunk(len(output.token_ids), output.token_ids, output.text, result.num_cached_tokens, stopped)

    def close(self) -> None:
        self._engine.shutdown()


def _arguments(setup: Setup) -> dict[str, Any]:
    """vLLM's own names for its options are taken too."""
    given = translate("vllm", setup.options, (one.name for one in dataclasses.fields(vllm.AsyncEngineArgs)), _NAMES)
    if (ep_size := given.pop("ep_size", 1)) not in (1, given.get("tensor_parallel_size", 1)):
        raise OptionError("vLLM spreads experts over all of its devices or over none. Make --ep equal --tp, or 1.")
    defaults = {
        "model": setup.path,
        "max_model_len": setup.max_seq_len,
        "load_format": "dummy" if setup.random_weights else "auto",
        "skip_tokenizer_init": not setup.detokenize,
        "enable_prefix_caching": False,
        "enable_expert_parallel": ep_size > 1,
        "disable_log_stats": True,
    }
    return {name: value for name, value in (defaults | given).items() if value is not None}


def _facts(config: Any) -> Facts:
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    kind, tp_size = config.device_config.device_type, config.parallel_config.tensor_parallel_size
    return Facts(
        version=vllm.__version__,
        device=device_name(torch.device(kind)) if kind in ("cpu", "cuda") else kind,
        dtype=dtype_name(model.dtype),
        kv_cache_dtype=dtype_name(model.dtype) if cache.cache_dtype == "auto" else cache.cache_dtype,
        quantization=model.quantization,
        random_weights=config.load_config.load_format == "dummy",
        max_batch_size=scheduler.max_num_seqs,
        max_num_tokens=scheduler.max_num_batched_tokens,
        max_seq_len=model.max_model_len,
        kv_cache_fraction=cache.gpu_memory_utilization,
        prefix_reuse=cache.enable_prefix_caching,
        scheduling_policy=scheduler.policy,
        tp_size=tp_size,
        ep_size=tp_size if config.parallel_config.enable_expert_parallel else 1,
        settings={"enforce_eager": model.enforce_eager, "async_scheduling": scheduler.async_scheduling},
    )
