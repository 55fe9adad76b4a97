"""Compiles the kernels for a GPU that is not here, and checks that each fits its shared memory.

Run as a module from tests/, with a compute capability, in a process in which Triton's interpreter is off.
"""

import dataclasses
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.quantised import FP8
from autodeploy.custom_ops.triton import KERNELS, Launcher, Target, one_shot, unsupported
from autodeploy.custom_ops.triton.attention import Delegate
from support.matrices import random_matrix

TARGETS = {
    80: Target(80, 166912, 108),
    86: Target(86, 101376, 72),
    89: Target(89, 101376, 46),
    90: Target(90, 232448, 132),
}


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiler(Launcher):
    count = 0

    def __call__(self, kernel, grid, *args, **options):
        pdl = self.target.dependent_launch
        assert all(
            value is not None or not one.annotation_type for one, value in zip(kernel.params, args, strict=False)
        )
        compiled = kernel.warmup(*args, grid=grid, PDL=pdl, launch_pdl=pdl, **options)
        assert compiled.metadata.shared <= self.target.shared_memory, (compiled.name, compiled.metadata.shared, options)
        self.count += 1


def attention_arguments(dtype, heads, kv_heads, size, tiles, extras, tokens=512):
    q, k = (torch.empty(1, tokens, count, size, dtype=dtype) for count in (heads, kv_heads))
    cache, ints = torch.empty(2, kv_heads, 16, size, dtype=dtype), torch.empty(512, dtype=torch.int64)
    step = (ints, ints, ints[: 1 if extras else 512], ints.view(-1, 2)[:tiles], ints[:2], ints.int().view(1, 2, -1))
    table, gain = torch.empty(4, size, dtype=dtype), torch.empty(size, dtype=dtype)
    options = (512, 30.0, gain, table, table, False, gain, gain, 1e-6) if extras else ()
    options += (512, gain.float(), torch.empty(1, 512, heads, 64, dtype=dtype)) if size == 80 else ()
    return q, k, k, cache, cache, step, 0, 0.1, *options


def step_of(tiles):
    ints = torch.empty(512, dtype=torch.int64)
    return ints, ints, ints[:8], ints.view(-1, 2)[:tiles], ints[:2], ints.int().view(1, 2, -1)


def state_and_latent_calls(dtype, thorough):
    def empty(*shape):
        return torch.empty(1, 512, *shape, dtype=dtype)

    state = (torch.empty(2, 49152), step_of(4), 512)
    for tiles in (4, 0):
        weight = torch.empty(8192, 4, dtype=dtype)
        yield ops.cached_conv, (empty(8192), weight, None, "silu", state[0], step_of(tiles), 512)
    forms = [(128, 128, (1, 1), None, True)]
    if thorough:
        forms += [(256, 64, (1, 1), None, False), (128, 128, (1, 128), None, True)]
        forms += [(16, 1024, (1024, 1), torch.empty(4, 1024, 16), False)]
    for size, value_size, spans, rates, delta in forms:
        operands = (empty(2, size), empty(2, size), empty(4, value_size), empty(4, *spans).float(), empty(4, spans[0]))
        yield ops.cached_recurrence, (*operands, rates, delta, 1e-6 if delta else None, 0.1, *state)
    caches = [torch.empty(2, 1, 16, size, dtype=dtype) for size in (64, 512)]
    for heads in (16, 128) if thorough and dtype != torch.float32 else (16,):
        operands = (empty(heads, 512), empty(heads, 64), empty(1, 512), empty(1, 64))
        yield ops.latent_attention, (*operands, *caches, step_of(4), 0, 0.1)
    if thorough:
        chosen = torch.empty(1, 512, 2048, dtype=torch.int32)
        yield ops.latent_attention, (*operands, *caches, step_of(4), 0, 0.1, torch.empty(heads), chosen)
        keys = torch.empty(2, 1, 16, 128, dtype=dtype)
        yield ops.paged_select_keys, (empty(64, 128), empty(1, 128), empty(64).float(), 2048, keys, step_of(4), 0)


def quantised_calls(thorough):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    for form in ("fp8_blocks", "int4_zeros_reordered", "mxfp4") if thorough else ("int4",):
        weight = random_matrix(form, 256, 1536)
        for tokens in (1, 8, 128, 1024) if form == "int4_zeros_reordered" else (1, 8):
            yield ops.fused_linear, (empty(tokens, 1536), weight, None, "silu gated")
    weight = dataclasses.replace(random_matrix("fp8", 4096, 1024), rounds_inputs=True)
    for tokens in (1, 8, 64, 256, 1024) if thorough else (1, 64):
        yield ops.fused_linear, (empty(tokens, 1024), weight, None, "silu gated", None, empty(1024), 1e-6)
    yield ops.fused_linear, (empty(1024, 1024), weight, empty(4096), None, empty(1024, 4096))
    weight = dataclasses.replace(random_matrix("fp8_blocks", 4096, 1024), rounds_inputs=True)
    yield ops.fused_linear, (empty(1024, 1024), weight)
    stacks = [
        dataclasses.replace(random_matrix("fp8", 8, 256, 256), rounds_inputs=True),
        random_matrix("mxfp4", 8, 256, 256),
    ]
    for stack in stacks if thorough else stacks[:1]:
        for tokens in (8, 1024) if thorough else (1024,):
            yield ops.expert_linear, (empty(tokens, 256), torch.empty(tokens, 2, dtype=torch.int64), stack)
    for sizes in ((32, 8, 128), (8, 4, 256)) if thorough else ((32, 8, 128),):
        q, k, v, cache, _, *rest = attention_arguments(torch.bfloat16, *sizes, 4, False)
        yield ops.paged_attention, (q, k, v, cache.to(FP8), cache.to(FP8), *rest)
    caches = [torch.empty(2, 1, 16, size, dtype=FP8) for size in (64, 512)]
    operands = (empty(1, 512, heads, size) for heads in (16, 1) for size in (512, 64))
    yield ops.latent_attention, (*operands, *caches, step_of(4), 0, 0.1)


def calls(dtype, thorough):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    for tokens in (1, 8, 32, 64, 128, 256, 1024) if thorough else (1, 8, 1024):
        x, weight = empty(tokens, 1024), empty(2048, 1024)
        yield ops.fused_linear, (x, weight, empty(2048), "gelu gated", None, empty(1024), 1e-6)
        yield ops.fused_linear, (x, empty(16384, 1024), None, "silu gated")
        if tokens == 1024:
            yield ops.fused_linear, (x, empty(8192, 1024), empty(8192), "gelu")
        if tokens <= 64:
            yield ops.fused_linear, (x, weight, None, None, empty(tokens, 2048))
        if thorough or tokens == 1:
            experts = torch.empty(tokens, 2, dtype=torch.int64)
            yield ops.moe, (x, experts, empty(tokens, 2), empty(8, 512, 1024), empty(8, 1024, 256), "silu gated")
    for outputs in (2304, 5120, 18432) if thorough else ():  # three splits, one wave, and three waves
        yield ops.fused_linear, (empty(64, 9216), empty(outputs, 9216))
    yield from state_and_latent_calls(dtype, thorough)
    yield ops.add_rms_norm, (x, x, empty(1024), 1e-6, True)
    yield ops.activate, (x, "gelu_tanh gated limit=7.0")
    yield torch.ops.aten.layer_norm.default, (empty(4, 1280), [1280], empty(1280), empty(1280))
    yield ops.route, (empty(4, 128), 8, True)
    logits, draws, chosen = empty(4, 50257), torch.empty(4, 8, dtype=torch.float64), torch.empty(4, dtype=torch.int64)
    yield ops.sample, (logits, draws, chosen)
    yield ops.score_logits, (logits, draws, chosen, 8)
    yield ops.adjust_logits, (logits, draws, logits.short(), torch.empty(4, 4), torch.empty(4, 3, 1536))
    for tokens in (512, 16):
        yield ops.paged_attention, attention_arguments(dtype, 32, 8, 128, 4, False, tokens)
    for heads, kv_heads, size in ((20, 20, 64), (8, 4, 256)) if thorough else ((20, 20, 64),):
        q, k, v, *cache, step, group, scale = attention_arguments(dtype, heads, kv_heads, size, 4, False)
        window, softcap = (512, 30.0) if size == 256 else (None, None)
        yield ops.paged_cross_attention, (q, *cache, step, group, scale, softcap)
        yield ops.store_keys, (k, v, *cache, step[0][None], 0)
        yield ops.encoder_attention, (q, k, v, scale, window, softcap, torch.empty(heads, 183), step[0].view(-1, 4))
    if thorough:
        for sizes in ((8, 4, 256), (32, 8, 64), (32, 32, 80), (8, 1, 512)):
            yield ops.paged_attention, attention_arguments(dtype, *sizes, 4, True)
        for sizes in ((8, 4, 256), (32, 32, 80), (8, 1, 512)):
            yield ops.paged_attention, attention_arguments(dtype, *sizes, 4, True, tokens=16)


def compile_those_without_an_op(compiler, dtype):
    for takes_singles in (False, True):
        delegate = Delegate(lambda *tensors: None, takes_singles)
        KERNELS[ops.paged_attention](compiler, *attention_arguments(dtype, 32, 8, 128, 4, False), delegate=delegate)
    boxes, x = one_shot.Mailboxes.at([0, 0], 0, 4096, dtype, torch.device("cpu")), torch.empty(8, 4096, dtype=dtype)
    one_shot.all_reduce_rms_norm(compiler, boxes, x, x, x[0], 1e-6, True)


if __name__ == "__main__":
    capability, thorough = int(sys.argv[1]), "thorough" in sys.argv
    triton.runtime.driver.set_active(AbsentDriver(capability))
    compiler = Compiler(TARGETS[capability], torch.device("cpu"))
    for dtype in (torch.bfloat16, torch.float32) if thorough else (torch.bfloat16,):
        # The rarer shapes are slow to compile in float32, so only the target with the least shared memory gets them.
        for op, args in calls(dtype, thorough and (dtype != torch.float32 or capability == 86)):
            if op is ops.paged_attention and unsupported(op, dict(zip("qkv", args, strict=False)), compiler.target):
                assert dtype == torch.float32 and args[0].shape[3] > 256
            else:
                KERNELS[op](compiler, *args)
    for op, args in quantised_calls(thorough):
        KERNELS[op](compiler, *args)
    compile_those_without_an_op(compiler, torch.bfloat16)
    print(compiler.count, "kernels")
