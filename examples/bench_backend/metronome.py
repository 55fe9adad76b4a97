"""A backend for `autodeploy bench`: an ideal engine, which gives each running request a token on every beat.

    pip install ./examples/bench_backend
    autodeploy bench --model qwen3-0.6b throughput --workload short --backend metronome --streaming

It runs no model, so it also shows what the load generator can keep up with.
"""

import asyncio
from collections.abc import AsyncGenerator

from autodeploy.bench.options import translate
from autodeploy.bench.protocol import Chunk, Facts, Request, Setup
from autodeploy.validation import integer, number


class Metronome:
    def __init__(self, setup: Setup) -> None:
        """Load the model here. `translate` refuses any option that is not listed."""
        options = translate("metronome", setup.options, kept=("max_batch_size", "step_ms"))
        step_ms = number("step_ms", options.get("step_ms", 10), 0, 1e6, above_low=True)
        size = integer("max_batch_size", options.get("max_batch_size", 2000), 1)
        self._step_s, self._seats, self._streaming = step_ms / 1000, asyncio.Semaphore(size), setup.streaming
        self._beat: asyncio.Event | None = None
        self.facts = Facts(version="0.1.0", max_batch_size=size, prefix_reuse=False, settings={"step_ms": step_ms})

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Runs for many requests at once, so it must await and never block. It repeats the prompt's last token."""
        token = request.input_ids[-1:]
        async with self._seats:
            for _ in range(request.output_tokens):
                await self._next_beat().wait()
                if self._streaming:
                    yield Chunk(1, token)
        if not self._streaming:
            yield Chunk(request.output_tokens, token * request.output_tokens)

    def close(self) -> None:
        """Release the model here."""

    def _next_beat(self) -> asyncio.Event:
        if self._beat is None or self._beat.is_set():
            self._beat, loop = asyncio.Event(), asyncio.get_running_loop()
            loop.call_later(self._step_s - loop.time() % self._step_s, self._beat.set)
        return self._beat
