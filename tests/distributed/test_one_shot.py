"""The fused kernel, with ordinary tensors as the ranks' mailboxes."""

import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.triton import Launcher, one_shot
from support.engines import eventually
from support.kernels import DEVICE, DTYPES, TARGETS, assert_close, randn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")


def mailboxes(size, width, dtype):
    memory = [torch.zeros(one_shot.shared_bytes(width, dtype), dtype=torch.uint8, device=DEVICE) for _ in range(size)]
    addresses = [x.data_ptr() for x in memory]
    return memory, [one_shot.Mailboxes.at(addresses, rank, width, dtype, DEVICE) for rank in range(size)]


def one_after_another(boxes, call):
    """Each rank posts its rows without waiting, and then makes the same call again, when all have posted."""
    for box in boxes:
        call(box._replace(counts=box.counts.clone(), abandoned=torch.ones_like(box.abandoned)))
    return [call(box) for box in boxes]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_rank_gets_the_sum_and_its_norm(dtype):
    _memory, boxes = mailboxes(3, 48, dtype)
    launch = Launcher(TARGETS[0], DEVICE)
    for rows, width, first in ((2, 40, False), (1, 48, True), (3, 40, False)):
        terms, residual = randn(3, 1, rows, width, dtype=dtype), randn(1, rows, width, dtype=dtype)
        arguments = (residual, randn(width, dtype=dtype), 1e-6, first)

        def fused(box, terms=terms, arguments=arguments):
            return one_shot.all_reduce_rms_norm(launch, box, terms[box.rank], *arguments)

        results = one_after_another(boxes, fused)
        for got, want in zip(results[0], ops.add_rms_norm(terms.float().sum(0), *arguments), strict=True):
            assert_close(got, want, dtype)
        assert all(torch.equal(own[0], results[0][0]) for own in results)
    for total in one_after_another(boxes, lambda box: one_shot.all_reduce(launch, box, terms[box.rank])):
        assert_close(total, terms.float().sum(0), dtype)


@pytest.mark.gpu
def test_ranks_on_their_own_streams_wait_for_each_other():
    """Each stream replays 50 calls in a row, so a slot that was reused too early would show."""
    dtype, launch = torch.bfloat16, Launcher(TARGETS[0], DEVICE)
    _memory, boxes = mailboxes(4, 4096, dtype)
    terms, graphs, results = randn(50, 4, 8, 4096, dtype=dtype), [], []
    one_after_another(boxes, lambda box: one_shot.all_reduce(launch, box, terms[0, box.rank]))  # compiles
    for box in boxes:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append([one_shot.all_reduce(launch, box, term[box.rank]) for term in terms])
        graphs.append(graph)
    *streams, spare = (torch.cuda.Stream() for _ in range(5))
    one = torch.ones(1, dtype=torch.int32).pin_memory()
    torch.cuda.synchronize()
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    try:
        eventually(lambda: all(stream.query() for stream in streams))
    finally:
        with torch.cuda.stream(spare):
            for box in boxes:
                box.abandoned.copy_(one, non_blocking=True)
    for own in results:
        assert_close(torch.stack(own), terms.float().sum(1), dtype)
