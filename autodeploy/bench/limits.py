"""The most output tokens per second that a card allows, from its measured ceilings.

Matrix products take the larger of their arithmetic and their weight traffic. Attention's cache reads and prompt
arithmetic come on top. Everything else is free.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Card(NamedTuple):
    bytes_per_s: float
    flops: Mapping[int, float]
    """Sustained, by the bytes in a weight."""


H100 = Card(3.09e12, {2: 693e12, 1: 1256e12})
CARDS = {"NVIDIA H100 80GB HBM3": H100}
_GATED = ("silu", "gelu_pytorch_tanh")
_OTHER_DESIGNS = ("kv_lora_rank", "shared_expert_intermediate_size", "n_shared_experts", "mlp_only_layers")


@dataclass(frozen=True)
class Sizes:
    """Counts of weights are over all layers."""

    attention: int
    expert: int
    head: int
    num_experts: int
    num_chosen: int
    q_width: int
    kv_width: int
    windows: Mapping[float, int]
    """How many layers see that many keys."""


def model_sizes(config: Mapping[str, Any]) -> Sizes | None:
    """None for any design but a stack of attention layers with gated MLPs or routed experts."""
    if config.get("hidden_act", config.get("hidden_activation")) not in _GATED or any(map(config.get, _OTHER_DESIGNS)):
        return None
    try:
        layers, hidden, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden // heads
        q_width, kv_width = heads * head_dim, config["num_key_value_heads"] * head_dim
        inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        window = config.get("use_sliding_window", True) and config.get("sliding_window")
        kinds = config.get("layer_types") or ["sliding_attention" if window else "full_attention"] * layers
        spans = [{"full_attention": np.inf, "sliding_attention": window or np.inf}[kind] for kind in kinds]
        weights = (
            layers * 2 * hidden * (q_width + kv_width),
            layers * 3 * hidden * inner,
            hidden * config["vocab_size"],
        )
    except (KeyError, TypeError):
        return None
    if any("mamba" in key or "ssm" in key for key in config):
        return None
    experts = (
        config.get("num_experts") or config.get("num_local_experts") or 1,
        config.get("num_experts_per_tok") or 1,
    )
    return Sizes(*weights, *experts, q_width, kv_width, {span: spans.count(span) for span in spans})


def limit_tok_s(
    sizes: Sizes, lengths: Sequence[tuple[int, int]], card: Card, width: int = 2, concurrency: int | None = None
) -> float:
    """`lengths` are of each prompt and output. `width` is the bytes in a weight and in a cache entry.

    Without `concurrency`, every request runs at once.
    """
    prompts, outputs = np.array(lengths, float).T
    per_token_s = 2 * (sizes.attention + sizes.num_chosen * sizes.expert) / card.flops[width]
    seconds = prompts.sum() * per_token_s
    for window, layers in sizes.windows.items():
        cached_pairs = _pairs(prompts + outputs - 1, window) - _pairs(prompts, window)
        seconds += layers * 4 * sizes.q_width * _pairs(prompts, window) / card.flops[2]
        seconds += layers * 2 * sizes.kv_width * width * cached_pairs / card.bytes_per_s

    live = len(outputs) - np.bincount(outputs.astype(int)).cumsum()[1:-1]  # at each decode step
    if concurrency is not None and concurrency < len(outputs):
        live = np.full(int(live.sum()) // concurrency, concurrency)
    touched = sizes.num_experts * (1 - (1 - sizes.num_chosen / sizes.num_experts) ** live)
    traffic_s = ((sizes.attention + touched * sizes.expert) * width + 2 * sizes.head) / card.bytes_per_s
    seconds += np.maximum(traffic_s, live * (per_token_s + 2 * sizes.head / card.flops[2])).sum()
    return float(outputs.sum() / seconds)


def _pairs(lengths: np.ndarray, window: float) -> float:
    """Of a query and a key that it sees."""
    seen = np.minimum(lengths, window)
    return float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())
