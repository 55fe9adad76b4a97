"""What the sections share: a model, the method's options, and one timed call."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import autodeploy
from autodeploy.bench.model import Model, open_model
from autodeploy.bench.protocol import Request
from autodeploy.bench.reference import Shape, draw
from autodeploy.errors import EngineError

METHOD = {"max_seq_len": 4096, "max_batch_size": 2048}
WARM_UP = Shape(64, (128, 128), (32, 32))
_SMALL_METHOD = {"max_seq_len": 512, "max_batch_size": 32}
_SMALL_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 16,
    "vocab_size": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Job:
    name: str
    workloads: list[str]
    small: bool
    overrides: dict[str, Any]
    scratch: Path

    @cached_property
    def model(self) -> Model:
        model = open_model(self.name)
        if not (self.small and model.is_reference):
            return model
        config: dict[str, Any] = {key: _SMALL_CONFIG.get(key, value) for key, value in model.config.items()}
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][-config["num_hidden_layers"] :]
        if "kv_lora_rank" in config:
            config["num_key_value_heads"] = config["num_attention_heads"]
        (self.scratch / "config.json").write_text(json.dumps(config))
        return open_model(self.name, str(self.scratch))

    @property
    def method(self) -> dict[str, Any]:
        return _SMALL_METHOD if self.small else METHOD

    def start(self, text: bool = False, **options: Any) -> "autodeploy.LLM":
        """With random weights. With `text`, it has a made-up tokenizer."""
        from autodeploy.bench.backends.device import device_name
        from autodeploy.bench.checkpoint import made_up_tokenizer

        tokenizer = made_up_tokenizer(self.model.config["vocab_size"]) if text else None
        options = self.method | {"skip_loading_weights": True, "skip_tokenizer_init": not text} | options
        llm = autodeploy.LLM(self.model.path, **options | {"tokenizer": tokenizer} | self.overrides)
        cache_tokens = llm.stats().num_pages * llm.options.kv_cache_config.tokens_per_block
        print(f"{device_name(llm.options.device)}; the cache holds {cache_tokens:,} tokens", file=sys.stderr)
        return llm

    def requests(self, shape: Shape, seed: str) -> list[Request]:
        if self.small:
            inputs, outputs = (tuple(min(max(n // 16, 2), 256) for n in span) for span in shape[1:])
            shape = Shape(min(shape.num_requests, 40), inputs, outputs)  # type: ignore[arg-type]
        return draw(shape, seed, self.model.vocab_size)


def rate_tok_s(llm: "autodeploy.LLM", requests: Sequence[Request], **sampling: Any) -> float:
    """Of one whole `generate` call, which must return every token and find no prefix in the cache."""
    sampling = {"ignore_eos": True, "detokenize": False} | sampling
    params = [autodeploy.SamplingParams(max_tokens=request.output_tokens, **sampling) for request in requests]
    prompts, started = [request.input_ids for request in requests], time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    elapsed_s = time.perf_counter() - started
    counts = [len(output.token_ids) for result in results for output in result.outputs]
    if counts != [one.max_tokens for one in params for _ in range(one.n)]:
        raise EngineError("Some requests returned the wrong number of tokens.")
    if hits := sum(result.cached_tokens for result in results):
        raise EngineError(f"{hits} prompt tokens came from the prefix cache.")
    return sum(counts) / elapsed_s


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
