import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.step import STATE_LINE
from autodeploy.custom_ops.triton import KERNELS, Launcher, unsupported
from support.kernels import A10, DEVICE, DTYPES, TARGETS, assert_close, paged_case, randn, widened

STEPS = {
    "decode": [(0, 1), (5, 1), (70, 1)],
    "mixed": [(9, 1), (0, 1), (0, 2), (3, 2), (7, 37)],
    "tiles": [(0, 128), (4, 133)],
}
OFFSET = 2 * STATE_LINE


def with_states(sequences, size, page=3 * STATE_LINE):
    """A pool and a step for (cached, new) token counts. What no sequence may read holds NaN."""
    step = paged_case(sequences, torch.float32, 1, 1, 1, page_size=2**20, padding=2)[5]
    each = -(-(OFFSET + size) // page)
    table = torch.zeros(2, len(sequences) + 1, each, dtype=torch.int32, device=DEVICE)
    table[1, 1:] = 1 + torch.randperm(len(sequences) * each).view(-1, each)
    pool = torch.full((len(sequences) * each + 1, page), torch.nan, device=DEVICE)
    for pages, (cached, _) in zip(table[1, 1:].long(), sequences, strict=True):
        state = pool[pages].flatten()
        state[OFFSET : OFFSET + size] = randn(size, scale=0.3) if cached else torch.nan
        pool[pages] = state.view(each, page)
    tiles = torch.cat((step.tiles[:-1].flip(0), step.tiles[-1:]))  # they come in no particular order
    return pool, step._replace(page_table=table, tiles=tiles)


def conv_arguments(tokens, dtype, channels=40, taps=4):
    x = randn(1, tokens, channels + 8, dtype=dtype)[..., 8:]
    extras = (randn(channels, dtype=dtype), "silu") if taps == 4 else (None, None)
    return [x, randn(channels, taps, dtype=dtype, scale=0.5), *extras]


def recurrence_arguments(kind, tokens, dtype, heads=2, groups=1, size=16, value_size=24):
    q, k = randn(1, tokens, 2 * groups, size, dtype=dtype, scale=size**-0.5).chunk(2, 2)
    q.mul_(0.3).add_(k)  # or a first token's whole result could be a product that cancels to almost nothing
    v, delta = randn(1, tokens, heads, value_size, dtype=dtype), kind in ("delta", "kda")
    spans = {"kda": (1, size), "mamba1": (value_size, 1)}.get(kind, (1, 1))
    decay, strength = -randn(1, tokens, heads, *spans, scale=0.3).abs(), randn(1, tokens, heads, spans[0]).sigmoid()
    rates = randn(heads, value_size, size).abs() if kind == "mamba1" else None
    return [q, k, v, decay, strength.to(dtype), rates, delta, 1e-6 if delta else None, 0.5 if delta else 1.0]


def check(op, sequences, size, make, dtype, **options):
    """Two steps, so that the second reads the state that the first left."""
    pool, step = with_states(sequences, size, **options)
    pools, later = [pool.clone() for _ in TARGETS], paged_case([(1, 1)] * len(sequences), torch.float32, 1, 1, 1)[5]
    for current in (step, later._replace(page_table=step.page_table)):
        args = make(len(current.rows))
        expected = op(*widened(args), pool, current, OFFSET)
        for target, own in zip(TARGETS, pools, strict=True):
            got = KERNELS[op](Launcher(target, DEVICE), *args, own, current, OFFSET)
            assert_close(got.flatten(2), expected.flatten(2), dtype)
    for own in pools:
        assert own[0].isnan().all() and own[step.page_table[1, :, 0].long(), :OFFSET].isnan().all()


@pytest.mark.parametrize(
    ("step", "taps", "dtype"), [("decode", 4, DTYPES[-1]), ("mixed", 4, torch.float32), ("tiles", 2, torch.float32)]
)
def test_the_convolutions_kernel(step, taps, dtype):
    size = (taps - 1) * STATE_LINE
    check(ops.cached_conv, STEPS[step], size, lambda tokens: conv_arguments(tokens, dtype, taps=taps), dtype)


@pytest.mark.parametrize(
    ("kind", "step", "dtype", "size"),
    [
        ("delta", "decode", torch.float32, 16),
        ("delta", "mixed", DTYPES[-1], 16),
        ("delta", "mixed", torch.float32, 24),
        ("mamba2", "tiles", DTYPES[-1], 16),
        ("kda", "mixed", torch.float32, 12),
        ("mamba1", "mixed", torch.float32, 4),
    ],
)
def test_the_recurrences_kernel(kind, step, dtype, size):
    sizes = {"size": size, "heads": 2 if kind == "delta" else 1}
    check(ops.cached_recurrence, STEPS[step], 1536, lambda n: recurrence_arguments(kind, n, dtype, **sizes), dtype)


@pytest.mark.parametrize("kind", ["conv", "delta", "mamba1"])
def test_steps_add_up_to_the_whole_sequence(kind):
    whole, cached = (ops.causal_conv, ops.cached_conv) if kind == "conv" else (ops.recurrence, ops.cached_recurrence)
    args = conv_arguments(12, torch.float32) if kind == "conv" else recurrence_arguments(kind, 12, torch.float32)
    (pool, first), count, parts = with_states([(0, 1)], 1536), 1 if kind == "conv" else 5, []
    for start, end in ((0, 2), (2, 3), (3, 12)):
        step = paged_case([(start, end - start)], torch.float32)[5]._replace(page_table=first.page_table)
        parts.append(cached(*(x[:, start:end] for x in args[:count]), *args[count:], pool, step, OFFSET))
    torch.testing.assert_close(torch.cat(parts, 1), whole(*args))


def test_sizes_beyond_the_kernels_are_refused():
    assert "at most 512" in unsupported(ops.cached_recurrence, {"q": torch.empty(1, 1, 1, 1024)}, A10)
    assert "at most 33" in unsupported(ops.cached_conv, {"x": torch.empty(1), "weight": torch.empty(8, 64)}, A10)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("delta", (32, 16, 128, 128)),
        ("delta", (6, 6, 96, 192)),
        ("kda", (8, 8, 128, 128)),
        ("mamba2", (32, 8, 128, 64)),
        ("mamba2", (8, 1, 256, 128)),
        ("mamba1", (1, 1, 16, 5120)),
        ("conv", (8192 + 256,)),
    ],
)
def test_real_sizes(kind, sizes):
    dtype = torch.bfloat16
    for sequences in ([(index % 3, 1) for index in range(70)], [(5, 1)] * 70 + [(0, 300), (9, 2), (9, 129)]):
        if kind == "conv":
            op, size, make = ops.cached_conv, 3 * 17 * STATE_LINE, lambda n: conv_arguments(n, dtype, *sizes)
        else:
            size = sizes[0] * sizes[3] * (1 << (sizes[2] - 1).bit_length())
            op, make = ops.cached_recurrence, lambda n: recurrence_arguments(kind, n, dtype, *sizes)
        check(op, sequences, size, make, dtype, page=48 * STATE_LINE)
