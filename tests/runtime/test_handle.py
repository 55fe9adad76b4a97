import asyncio
import copy
import dataclasses
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodeploy import EngineError
from autodeploy.runtime import delivery
from support.engines import PATIENCE_S, HashEngine, eventually, exactly


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def rig(request):
    with HashEngine(overlap=request.param, max_batch_size=2) as rig:
        yield rig


def assert_idle(rig):
    stats = rig.engine.stats()
    assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0)


def assert_whole_stream(rig, stream, count):
    assert [result.finished for result in stream] == [False] * (len(stream) - 1) + [True]
    tokens = []
    for result in stream:
        tokens += result.outputs[0].token_ids_diff
        assert result.outputs[0].token_ids == tokens
    assert len(tokens) == count
    rig.assert_greedy(stream[-1])


def test_a_stream_yields_each_token_as_it_comes_and_the_tenth_behaves_as_the_first():
    with HashEngine() as rig:
        for _ in range(10):
            gate, stream = rig.gate(), []
            handle = rig.submit([3, 4, 5], exactly(4), streaming=True)
            gate.wait()
            for _ in range(3):
                gate.step()
                stream.append(next(handle))
            gate.open()
            stream += handle
            assert [len(result.outputs[0].token_ids_diff) for result in stream[:3]] == [1, 1, 1]
            assert_whole_stream(rig, stream, 4)
            assert list(handle) == []


def test_many_streams_take_turns_but_no_first_token_waits(monkeypatch):
    monkeypatch.setattr(delivery, "UPDATES_PER_S", 0)
    monkeypatch.setattr(delivery, "MIN_UPDATES_PER_STEP", 1)
    with HashEngine() as rig:
        gate, handles = rig.gate(), rig.submit_all([[3], [4], [5]], exactly(12), streaming=True)
        gate.wait()
        lengths = []
        for _ in range(7):
            gate.step()
            lengths.append(sorted(len(handle.outputs[0].token_ids) for handle in handles))
        assert lengths == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5, 6], [5, 6, 7]]
        gate.open()
        for handle in handles:
            assert_whole_stream(rig, list(handle), 12)


def test_a_request_that_is_not_streamed_yields_only_its_final_result(rig):
    (result,) = rig.submit([3, 4, 5], exactly(9))
    assert_whole_stream(rig, [result], 9)


def test_threads_share_an_engine(rig):
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda n: list(rig.submit([n % 20, 4], exactly(1 + n % 9), True)), range(60)))
    for n, stream in enumerate(streams):
        assert_whole_stream(rig, stream, 1 + n % 9)
    assert len({stream[0].request_id for stream in streams}) == 60


def test_event_loops_share_an_engine(rig):
    async def client(n):
        handle = rig.submit([n, 4], exactly(8), streaming=True)
        stream = [result async for result in handle]
        assert (await handle.aresult()).outputs == (await handle).outputs == stream[-1].outputs
        return stream

    async def clients():
        return await asyncio.wait_for(asyncio.gather(*map(client, range(10))), PATIENCE_S)

    with ThreadPoolExecutor(2) as pool:
        for streams in pool.map(lambda _: asyncio.run(clients()), range(2)):
            for stream in streams:
                assert_whole_stream(rig, stream, 8)


def test_a_blocking_wait_works_inside_a_running_event_loop_as_in_a_notebook(rig):
    async def cell():
        return rig.submit([3], exactly(5)).result(PATIENCE_S)

    assert_whole_stream(rig, [asyncio.run(cell())], 5)


def test_a_wait_that_times_out_leaves_the_request_running(rig):
    gate, handle = rig.gate(), rig.submit([3], exactly(5))
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match="still running"):
            handle.result(timeout)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(handle.aresult(), 0.01))
    assert not handle.finished
    gate.open()
    assert_whole_stream(rig, [handle.result(PATIENCE_S)], 5)


def test_a_closed_event_loop_does_not_harm_the_engine(rig):
    gate, handle, loop = rig.gate(), rig.submit([3], exactly(5)), asyncio.new_event_loop()
    task = loop.create_task(handle.aresult())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    gate.open()
    assert_whole_stream(rig, [handle.result(PATIENCE_S)], 5)
    rig.assert_greedy(rig.generate([[4]], exactly(2))[0])
    task.get_coro().close()


def test_readers_of_one_stream_get_one_final_result_between_them(rig, monkeypatch):
    handle, barrier = rig.submit([3], exactly(3), streaming=True), threading.Barrier(2, timeout=PATIENCE_S)
    handle.result(PATIENCE_S)
    take = handle._take
    monkeypatch.setattr(handle, "_take", lambda: (barrier.wait(), take())[1])
    with ThreadPoolExecutor(2) as pool:
        assert [result is None for result in pool.map(lambda _: next(handle, None), range(2))].count(True) == 1


@pytest.mark.parametrize(
    ("ahead", "length", "steps", "has_tokens"),
    [(2, 3, 1, False), (0, 60, 1, False), (0, 3, 4, True)],
    ids=["queued", "prefill", "decode"],
)
def test_a_cancelled_request_ends_once_and_frees_its_pages(rig, ahead, length, steps, has_tokens):
    gate, others = rig.gate(), rig.submit_all([[5]] * ahead, exactly(20))
    handle = rig.submit([4] * length, exactly(30), streaming=True)
    gate.wait()
    gate.step(steps)
    handle.abort()
    handle.abort()
    gate.open()
    stream = list(handle)
    output = stream[-1].outputs[0]
    assert handle.aborted() and output.finish_reason == "cancelled" and bool(output.token_ids) == has_tokens
    assert_whole_stream(rig, stream, len(output.token_ids))
    for other in others:
        assert_whole_stream(rig, [other.result(PATIENCE_S)], 20)
    assert_idle(rig)


def test_cancelling_after_the_end_changes_nothing(rig):
    handle = rig.submit([3], exactly(4))
    result = handle.result(PATIENCE_S)
    handle.abort()
    rig.generate([[4]], exactly(1))
    assert not handle.aborted() and handle.result(0) == result


def test_dropping_a_half_read_stream_cancels_it(rig):
    gate, handle = rig.gate(), rig.submit([3], exactly(60), streaming=True)
    gate.wait()
    gate.step(2)
    assert not next(handle).finished
    del handle
    gc.collect()
    gate.open()
    eventually(lambda: not rig.engine.stats().running)
    assert rig.engine.stats().generated_tokens < 5
    assert_idle(rig)


def test_a_failure_during_a_read_is_not_taken_for_a_cancel(rig, monkeypatch):
    def explode(*arguments):
        raise KeyError("boom")

    gate, handle = rig.gate(), rig.submit([3], exactly(5, logits_processor=explode), streaming=True)
    output = handle._output

    def late_output(completion):
        gate.open()
        eventually(lambda: completion.finish_reason)
        return output(completion)

    monkeypatch.setattr(handle, "_output", late_output)
    with pytest.raises(EngineError, match="boom"):
        _ = handle.outputs


def test_an_update_copies_only_what_is_new_and_is_still_a_snapshot():
    copied = []

    class Counted(list):
        def __getitem__(self, index):
            copied.append(len(items) if isinstance(items := super().__getitem__(index), list) else 1)
            return items

    with HashEngine() as rig:
        gate, stream = rig.gate(), []
        handle = rig.submit([3, 4, 5], exactly(40, logprobs=1, prompt_logprobs=1), streaming=True)
        gate.wait()
        request, completion = handle._request, handle._request.completions[0]
        completion.tokens, completion.logprobs, request.prompt_logprobs = Counted(), Counted(), Counted([None])
        for _ in range(39):
            gate.step()
            stream.append(next(handle))
        gate.open()
        stream += handle
        assert sum(copied) == 2 * 40
        early, last = stream[4].outputs[0], stream[-1].outputs[0]
        assert copy.deepcopy(early) == early and dataclasses.asdict(early)["token_ids"] == last.token_ids[:5]
        assert early.logprobs == last.logprobs[:5] and len(early.prompt_logprobs) == 3
        assert [entry for result in stream for entry in result.outputs[0].logprobs_diff] == last.logprobs
        assert_whole_stream(rig, stream, 40)


def test_an_update_does_not_rebuild_the_outputs_that_wait_or_have_ended():
    with HashEngine(max_batch_size=1) as rig:
        gate, stream = rig.gate(), []
        handle = rig.submit([3], exactly(2, n=20), streaming=True)
        gate.wait()
        for _ in range(39):
            gate.step()
            stream.append(next(handle))
        gate.open()
        stream += handle
        assert len({id(output) for result in stream for output in result.outputs}) <= 4 * 20
        for index, last in enumerate(stream[-1].outputs):
            assert [token for result in stream for token in result.outputs[index].token_ids_diff] == last.token_ids
