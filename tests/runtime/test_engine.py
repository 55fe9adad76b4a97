import asyncio
import gc
import threading
import time
import weakref

import pytest
import torch

from autodeploy import EngineError
from autodeploy.runtime import engine
from support.engines import PATIENCE_S, Gate, HashEngine, engine_threads, eventually, exactly


@pytest.mark.parametrize("overlap", [False, True])
def test_a_fatal_error_fails_every_request_with_its_cause(overlap):
    before = engine_threads()
    with HashEngine(max_batch_size=2, overlap=overlap) as rig:
        (earlier,) = rig.submit_all([[3]], exactly(2))
        earlier.result(PATIENCE_S)
        cause = RuntimeError("an illegal memory access")

        def crash(step):
            if step.positions.max() == 4:
                raise cause

        rig.on_step = crash
        whole, streamed, awaited = rig.submit_all([[3], [4], [5]], exactly(20), streaming=True)
        waits = (lambda: whole.result(PATIENCE_S), lambda: list(streamed), lambda: asyncio.run(awaited.aresult()))
        for call in (*waits, rig.engine.check_health, lambda: rig.submit([3], exactly(1))):
            with pytest.raises(EngineError, match="RuntimeError: an illegal memory access") as caught:
                call()
            assert caught.value.__cause__ is cause
        assert list(streamed) == [] and earlier.result(0).finished
        eventually(lambda: engine_threads() <= before)
    assert not rig.engine.ended_cleanly


def test_a_step_that_hangs_fails_its_requests_and_does_not_hold_up_shutdown(monkeypatch):
    monkeypatch.setattr(engine, "_JOIN_TIMEOUT_S", 10 * PATIENCE_S)
    rig, release = HashEngine(step_timeout_s=0.05), threading.Event()
    timed_out = []
    rig.on_step = lambda step: timed_out.append(not release.wait(PATIENCE_S))
    with pytest.raises(EngineError, match=r"did not finish in 0\.05 s.*step_timeout_s"):
        rig.generate([[3]], exactly(2))
    rig.engine.shutdown()
    release.set()
    eventually(lambda: timed_out)
    assert timed_out == [False] and not rig.engine.ended_cleanly


def test_the_watchdog_ignores_an_idle_engine_and_time_spent_suspended(monkeypatch):
    with HashEngine(step_timeout_s=0.5) as rig:
        rig.generate([[3]], exactly(1))
        time.sleep(0.8)
        gate, handle = rig.gate(), rig.submit([3], exactly(2))
        gate.wait()
        with monkeypatch.context() as patch:
            patch.setattr(engine.time, "monotonic", lambda clock=time.monotonic: clock() + 1000)
            time.sleep(0.15)
        gate.open()
        assert handle.result(PATIENCE_S).finished


def test_shutdown_fails_what_is_pending_and_joins_the_threads():
    before, rig = engine_threads(), HashEngine(max_batch_size=1)
    gate, handles = rig.gate(), rig.submit_all([[3], [4]], exactly(50))
    gate.wait()
    closer = threading.Thread(target=rig.engine.shutdown)
    closer.start()
    for handle in handles:
        with pytest.raises(EngineError, match="shut down"):
            handle.result(PATIENCE_S)
    gate.open()
    closer.join()
    assert engine_threads() <= before and rig.engine.ended_cleanly
    assert rig.engine.stats().running == rig.engine.stats().waiting == 0
    with pytest.raises(EngineError, match="shut down"):
        rig.submit([3], exactly(1))


def test_a_logits_processor_can_shut_the_engine_down():
    rig = HashEngine()
    with pytest.raises(EngineError, match="shut down"):
        rig.generate([[3]], exactly(5, logits_processor=lambda *_: rig.engine.shutdown()))
    eventually(lambda: rig.engine.ended_cleanly)


@pytest.mark.parametrize("fatal", [False, True])
def test_an_error_that_is_kept_does_not_keep_the_cache(fatal):
    def explode(*arguments):
        raise KeyError("boom")

    with HashEngine() as rig:
        cache = weakref.ref(rig.engine._runner.caches[0])
        rig.on_step = explode if fatal else rig.on_step
        with pytest.raises(EngineError, match="boom") as caught:
            rig.generate([[3]], exactly(2, logits_processor=explode))
    gc.collect()
    assert cache() is None and isinstance(caught.value.__cause__, KeyError)


def test_finished_requests_are_forgotten():
    with HashEngine() as rig:
        processor = Gate()
        processor.open()
        alive = weakref.ref(processor)
        rig.generate([[3], [4]], exactly(3, logits_processor=processor))
        del processor
        eventually(lambda: alive() is None)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_fail_only_their_request(overlap, value):
    with HashEngine(overlap=overlap) as rig:
        spoiled = exactly(9, n=2, logits_processor=lambda _, logits, ids, *rest: logits + (len(ids[0]) > 3 and value))
        bad, good = rig.submit([3], spoiled), rig.submit([4], exactly(9))
        with pytest.raises(EngineError, match="NaN or infinite"):
            bad.result(PATIENCE_S)
        rig.assert_greedy(good.result(PATIENCE_S))
        assert rig.engine.stats().pages_in_use == 0


def test_too_many_pending_requests_are_refused(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PENDING_REQUESTS", 2)
    with HashEngine() as rig:
        with pytest.raises(EngineError, match="At most 2 requests"):
            rig.generate([[3]] * 3, exactly(1))
        assert len(rig.generate([[3]] * 2, exactly(1))) == len(rig.generate([[3]] * 2, exactly(1))) == 2


def test_stats_count_sequences_pages_tokens_and_steps():
    with HashEngine(max_batch_size=2, num_pages=40) as rig:
        gate, handles = rig.gate(), rig.submit_all([[3] * 5, [4] * 2, [5]], exactly(4))
        gate.wait()
        stats = rig.engine.stats()
        assert (stats.running, stats.waiting, stats.pages_in_use, stats["num_pages"]) == (2, 1, 3, 40)
        gate.open()
        for handle in handles:
            handle.result(PATIENCE_S)
        stats = rig.engine.stats()
        assert (stats.prompt_tokens, stats.generated_tokens, stats.steps, stats.preemptions) == (8, 12, 8, 0)
        assert 0 < stats.host_ms <= stats.step_ms
