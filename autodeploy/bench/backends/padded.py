"""transformers' `generate`, on one padded batch after another."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, StoppingCriteriaList

from autodeploy.bench.protocol import Request, Setup
from autodeploy.frontend.seq2seq import start_ids

# Not cuDNN, which torch prefers on Hopper: it builds a plan for each new length, so on every step.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_START = ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id")
_GATHER_S = 0.001  # for the requests that follow a finished batch to join the next


def generate_padded(model: Any, requests: Sequence[Request], **hooks: Any) -> list[list[int]]:
    """The batch runs until its longest output is complete. `hooks` go to `generate`."""
    width, encodes = max(len(request.input_ids) for request in requests), model.config.is_encoder_decoder
    ids, mask = torch.zeros(2, len(requests), width, dtype=torch.long)
    for row, request in enumerate(requests):
        own = slice(len(request.input_ids)) if encodes else slice(-len(request.input_ids), None)
        ids[row, own], mask[row, own] = torch.tensor(request.input_ids), 1
    # Replaced rather than passed, because unset fields would be filled from the model's own: its EOS and penalties.
    longest = max(request.output_tokens for request in requests)
    start = {name: getattr(model.generation_config, name) for name in _START if encodes}
    model.generation_config = GenerationConfig(max_new_tokens=longest, do_sample=False, pad_token_id=0, **start)
    if encodes:  # given as the prompt, a forced token does not count as output
        first = torch.tensor([start_ids(start)] * len(requests), device=model.device)
        hooks["decoder_input_ids"], width = first, first.shape[1]
    with sdpa_kernel(_ATTENTION):
        rows = model.generate(input_ids=ids.to(model.device), attention_mask=mask.to(model.device), **hooks)[:, width:]
    return [row[: request.output_tokens] for row, request in zip(rows.tolist(), requests, strict=True)]


@dataclass
class _Row:
    request: Request
    inbox: asyncio.Queue[tuple[list[int], bool] | Exception] = field(default_factory=asyncio.Queue)
    tokens: list[int] = field(default_factory=list)
    done: bool = False


class PaddedBatches:
    """Each request is answered when its own output is complete, but nothing joins a batch that is running."""

    def __init__(self, model: Any, setup: Setup, options: dict[str, Any]) -> None:
        on_gpu = model.device.type == "cuda"
        self._model, self._setup = model, setup
        self.max_batch_size = options.get("max_batch_size", 1024 if on_gpu else 64)
        self.max_num_tokens = options.get("max_num_tokens", 131_072 if on_gpu else 32_768)
        """In a whole batch, with padding and outputs."""
        self._waiting: deque[_Row] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def tokens(self, request: Request) -> AsyncGenerator[list[int], None]:
        self._waiting.append(row := _Row(request))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            last = False
            while not last:
                if isinstance(message := await row.inbox.get(), Exception):
                    raise message
                tokens, last = message
                yield tokens
        finally:
            row.done = True

    def close(self) -> None:
        self._waiting.clear()

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_S)
            if rows := self._take():
                try:
                    await asyncio.to_thread(self._run, rows, asyncio.get_running_loop())
                except Exception as error:
                    _deliver([(row, error) for row in rows])

    def _take(self) -> list[_Row]:
        rows: list[_Row] = []
        longest = (0, 0)
        while self._waiting and len(rows) < self.max_batch_size:
            prompt, output = self._waiting[0].request.lengths
            longest = (max(longest[0], prompt), max(longest[1], output))
            if rows and (len(rows) + 1) * sum(longest) > self.max_num_tokens:
                break
            if not (row := self._waiting.popleft()).done:
                rows.append(row)
        return rows

    def _run(self, rows: list[_Row], loop: asyncio.AbstractEventLoop) -> None:
        def after_step(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            messages = []
            for row, token in zip(rows, input_ids[:, -1].tolist(), strict=True):
                if not row.done:
                    row.tokens.append(token)
                    last = token == self._setup.eos_id or len(row.tokens) == row.request.output_tokens
                    row.done |= last
                    if self._setup.streaming or last:
                        messages.append((row, ([token] if self._setup.streaming else row.tokens, last)))
            if messages:
                loop.call_soon_threadsafe(_deliver, messages)
            return torch.tensor([row.done for row in rows], device=input_ids.device)

        requests = [row.request for row in rows]
        generate_padded(self._model, requests, stopping_criteria=StoppingCriteriaList([after_step]))


def _deliver(messages: Sequence[tuple[_Row, Any]]) -> None:
    for row, message in messages:
        row.inbox.put_nowait(message)
