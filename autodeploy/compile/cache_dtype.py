"""The type in which keys and values are kept. The graphs do not depend on it."""

from dataclasses import replace

from autodeploy import custom_ops as ops
from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops.quantised import FP8
from autodeploy.errors import UnsupportedModelError

_KNOWN = {ops.paged_attention, ops.paged_cross_attention, ops.latent_attention, ops.cached_conv, ops.cached_recurrence}


def with_cache_dtype(models: list[CompiledModel], dtype: str) -> list[CompiledModel]:
    """`dtype` is that of `KvCacheConfig`. Recurrent state stays in float32."""
    if dtype == "auto":
        return models
    cached = {node.target for node in models[0].body.nodes} & ops.CACHED
    if not models[0].cache_layout.layers:
        raise UnsupportedModelError("This model caches no keys or values to keep in FP8. Use a cache dtype of 'auto'.")
    for op in cached - _KNOWN:
        raise UnsupportedModelError(f"This model's `{op}` cannot use an FP8 cache. Use a cache dtype of 'auto'.")
    return [replace(model, cache_layout=replace(model.cache_layout, dtype=FP8)) for model in models]
