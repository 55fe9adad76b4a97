"""transformers' continuous batching, with its paged cache."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from autodeploy.bench.protocol import Request, Setup
from autodeploy.errors import EngineError

_CPU_CACHE_TOKENS = 32_768  # left to itself, it takes most of the machine's memory


class ContinuousBatches:
    def __init__(self, model: Any, setup: Setup, options: dict[str, Any]) -> None:
        config = ContinuousBatchingConfig(
            max_requests_per_batch=options.get("max_batch_size"),
            max_batch_tokens=options.get("max_num_tokens"),
            max_memory_percent=options.get("memory_fraction"),
            allow_block_sharing=False,
        )
        if model.device.type == "cpu":
            page_size = config.block_size or config.page_size  # renamed after transformers 5.17
            config.num_blocks = max(_CPU_CACHE_TOKENS, 2 * (setup.max_seq_len or 0)) // page_size
            config.max_batch_tokens = config.max_batch_tokens or 1024
        generation = GenerationConfig(do_sample=False, eos_token_id=setup.eos_id)
        self._manager = model.init_continuous_batching(generation, config)
        self._manager.warmup()
        self._manager.start()
        self._streaming, self._ids = setup.streaming, itertools.count()
        chosen = self._manager.continuous_batching_config
        self.max_batch_size, self.max_num_tokens = chosen.max_requests_per_batch, chosen.max_batch_tokens

    async def tokens(self, request: Request) -> AsyncGenerator[list[int], None]:
        name, inbox, count, finished = str(next(self._ids)), asyncio.Queue[Any](), 0, False
        self._manager.register_result_handler(name, inbox.put_nowait)
        if not self._manager.add_request(request.input_ids, name, request.output_tokens, self._streaming):
            raise EngineError("transformers' batching thread has stopped.")
        try:
            while not finished:
                output = await inbox.get()
                if output.error:
                    raise EngineError(output.error)
                finished = output.is_finished()
                yield output.generated_tokens[count:]
                count = len(output.generated_tokens)
        finally:
            if not finished:
                self._manager.cancel_request(name)

    def close(self) -> None:
        self._manager.stop(hard_stop=True)
