"""Whether a model fits its device, and how much cache fits beside it."""

import dataclasses
import math

import torch

from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops.cross import MAX_FEATURES
from autodeploy.errors import NotEnoughMemoryError
from autodeploy.options import Options
from autodeploy.runtime.config import Limits
from autodeploy.runtime.memory import GIB, free_bytes, longest_sequence, pool_bytes
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sampler import Sampler
from autodeploy.runtime.tables import Paging


def limits_for(model: CompiledModel, options: Options) -> Limits:
    """An encoder reads an input whole, so a text must fit in one step. Features have their one size."""
    limits, encoder = options.limits(model.max_seq_len), model.encoder_info
    if encoder is None:
        return limits
    if encoder.features:
        count = max(1, min(limits.max_num_tokens // encoder.length, limits.max_batch_size, MAX_FEATURES))
        return dataclasses.replace(limits, max_encoder_len=encoder.length, max_encoder_tokens=count * encoder.length)
    length = min(encoder.length, limits.max_num_tokens)
    tokens = min(limits.max_num_tokens, limits.max_batch_size * length)
    return dataclasses.replace(limits, max_encoder_len=length, max_encoder_tokens=tokens)


def require_room(model: CompiledModel, device: torch.device, sharing: int = 1) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if (needed := sharing * model.weight_bytes) > (free := free_bytes(device)):
        smaller = "dtype bfloat16" if model.info.dtype == torch.float32 else "a smaller model"
        raise NotEnoughMemoryError(
            f"The weights take {needed / GIB:.1f} GiB, and {device} has {free / GIB:.1f} GiB free. "
            f"Free some memory, or use {smaller}{', or more GPUs (world_size)' * (device.type == 'cuda')}."
        )


def pool_capacity(model: CompiledModel, runner: Runner, paging: Paging, limits: Limits, options: Options) -> int:
    """Pages, besides the scratch page."""
    cache, page_bytes = options.kv_cache_config, model.cache_layout.page_bytes(limits.page_size)
    groups, num_rows = len(paging.windows), limits.max_batch_size + 1
    source_pages = paging.source_pages(limits.max_encoder_len)
    most = limits.max_batch_size * paging.state_pages + (
        limits.max_batch_size * (groups * paging.pages_per_group(limits.max_seq_len) + source_pages)
        if cache.max_tokens is None
        else (groups + paging.cross_groups) * (cache.max_tokens // limits.page_size)
    )
    asked = most if cache.max_tokens else int(paging.peak_pages(options.max_seq_len or 0)) + source_pages
    table_bytes = 4 * math.prod(paging.table_shape(num_rows, limits.max_seq_len))
    reserved = Sampler.extra_bytes(num_rows, model.info.vocab_size) + table_bytes
    if options.attn_backend == "triton+flashinfer" and limits.capture:  # its steps run outside the graphs' memory
        torch.cuda.empty_cache()
        reserved += free_bytes(options.device)
        runner.rehearse()
        reserved -= free_bytes(options.device)
    available = pool_bytes(
        options.device, runner.rehearse, cache.free_gpu_memory_fraction, reserved, (asked + 1) * page_bytes
    )
    return min(most, available // page_bytes - 1)


def fitting_encoder(model: CompiledModel, paging: Paging, capacity: int, limits: Limits) -> Limits:
    """A text may take the part of the pool that is its groups' share, or all that the longest output leaves."""
    if model.encoder_info is None or model.encoder_info.features:
        return limits
    spare = (capacity - int(paging.peak_pages(limits.max_seq_len - 1))) // paging.cross_groups
    pages = max(spare, capacity // (len(paging.windows) + paging.cross_groups), 1)
    return dataclasses.replace(limits, max_encoder_len=min(limits.max_encoder_len, pages * limits.page_size))


def fitting_length(paging: Paging, capacity: int, limits: Limits, options: Options) -> int:
    length = longest_sequence(paging, capacity - paging.source_pages(limits.max_encoder_len), limits.max_seq_len)
    if options.max_seq_len is not None and length < options.max_seq_len:
        raise NotEnoughMemoryError(
            f"The cache cannot hold one sequence of max_seq_len={options.max_seq_len}. "
            f"Use at most {length}, or give it more memory in kv_cache_config."
        )
    return length


def with_memory_share(options: Options, share: float) -> Options:
    """`options` for a pool that may take only `share` of what it otherwise would."""
    cache = options.kv_cache_config
    cache = dataclasses.replace(cache, free_gpu_memory_fraction=cache.free_gpu_memory_fraction * share)
    return dataclasses.replace(options, kv_cache_config=cache)
