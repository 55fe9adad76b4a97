"""The `autodeploy` backend. It uses only the public `LLM`."""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from autodeploy import __version__
from autodeploy.bench.backends.device import device_name, dtype_name
from autodeploy.bench.options import merge_options
from autodeploy.bench.protocol import Chunk, Facts, Request, Setup
from autodeploy.llm import LLM
from autodeploy.runtime.params import SamplingParams


class EngineBackend:
    def __init__(self, setup: Setup) -> None:
        defaults = {
            "max_seq_len": setup.max_seq_len,
            "skip_tokenizer_init": not setup.detokenize and "tokenizer" not in setup.options,
            "skip_loading_weights": setup.random_weights,
        }
        options = merge_options(defaults, {"kv_cache_config": {"enable_block_reuse": False}}, setup.options)
        self._setup, self._llm = setup, LLM(setup.path, **options)
        self.facts = _facts(self._llm)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        setup = self._setup
        params = SamplingParams(max_tokens=request.output_tokens, end_id=setup.eos_id, detokenize=setup.detokenize)
        handle = self._llm.generate_async(request.input_ids, params, setup.streaming)
        try:
            async for result in handle:
                output = result.outputs[0]
                ids, stopped = output.token_ids_diff, output.finish_reason == "stop"
                yield Chunk(len(ids), ids, output.text_diff, result.cached_tokens, stopped)
        finally:
            handle.abort()

    def stats(self) -> dict[str, Any]:
        return dataclasses.asdict(self._llm.stats())

    def close(self) -> None:
        self._llm.shutdown()


def _facts(llm: LLM) -> Facts:
    options, cache, drafts = llm.options, llm.options.kv_cache_config, llm.options.speculative_config
    return Facts(
        version=__version__,
        device=device_name(options.device),
        dtype=dtype_name(options.dtype),
        kv_cache_dtype=dtype_name(options.dtype) if cache.dtype == "auto" else cache.dtype,
        quantization=llm.quantization,
        speculation=drafts and drafts.decoding_type,
        tp_size=options.world_size or 1,
        ep_size=options.moe_expert_parallel_size or 1,
        random_weights=options.skip_loading_weights,
        max_batch_size=options.max_batch_size,
        max_num_tokens=options.max_num_tokens,
        max_seq_len=options.max_seq_len,
        kv_cache_fraction=cache.free_gpu_memory_fraction,
        prefix_reuse=cache.enable_block_reuse,
        scheduling_policy="MAX_UTILIZATION",
        settings={
            "compile_backend": options.compile_backend,
            "attn_backend": options.attn_backend,
            "tokens_per_block": cache.tokens_per_block,
            "num_pages": llm.stats().num_pages,
            "cuda_graph_config": options.cuda_graph_config and dataclasses.asdict(options.cuda_graph_config),
            **(dataclasses.asdict(drafts) if drafts else {}),
        },
        startup_s=dict(llm.startup_seconds),
    )
