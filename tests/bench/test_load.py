import asyncio
import itertools
from pathlib import Path

import pytest
from bench.scripted import ENDLESS, FAIL, SHORT, STALL, STOP, Scripted, VirtualClockLoop
from pytest import approx
from scipy import stats

from autodeploy.bench.load import Driver, Load, arrivals_s
from autodeploy.bench.metrics import percentiles
from autodeploy.bench.model import Model, open_model
from autodeploy.bench.protocol import Facts, Request, Setup
from autodeploy.bench.report import build_report
from autodeploy.bench.runs import Plan, Run

SETUP = Setup("m", "m", {"first_s": 0.2, "gap_s": 0.01}, streaming=True)


def request(output_tokens=11, first=50):
    return Request([first] * 10, output_tokens)


def measure(requests, *load, timeout_s=60, stop_at_s=None, facts=None, model=None):
    backend, load = Scripted(SETUP), Load(*load)
    driver = Driver(backend, timeout_s)
    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
        if stop_at_s:
            runner.get_loop().call_at(stop_at_s, driver.stop.set)
        trace = runner.run(driver.run(requests, load))
        assert backend.in_flight == 0
    run = Run("scripted", SETUP, load, requests, facts or Facts(), trace, interrupted=driver.stop.is_set())
    return build_report(Plan(model or Model("m", "m"), [], Path("data.jsonl")), run), trace, backend


def test_figures_follow_the_definitions():
    # One slot serves 0.3 s and then 0.4 s, the other 1.2 s.
    report, _, backend = measure([request(11), request(101), request(21)], 2)
    assert report["valid"] and backend.most_in_flight == 2
    performance, streaming = report["performance"], report["streaming_metrics"]
    assert performance["total_latency_ms"] == approx(1200)
    assert performance["avg_request_latency_ms"] == approx(1900 / 3)
    assert performance["request_throughput_req_s"] == approx(3 / 1.2)
    assert performance["system_output_throughput_tok_s"] == approx(133 / 1.2)
    assert performance["output_throughput_per_gpu_tok_s"] == approx(133 / 1.2)
    assert performance["system_total_throughput_tok_s"] == approx(163 / 1.2)
    assert performance["output_throughput_per_user_tok_s"] == approx((11 / 0.3 + 101 / 1.2 + 21 / 0.4) / 3)
    assert performance["request_latency_percentiles_ms"]["p50"] == approx(400)
    assert report["request_info"] == approx(
        {
            "num_requests": 3,
            "avg_num_concurrent_requests": 1.9 / 1.2,
            "avg_input_length": 10,
            "avg_output_length": 133 / 3,
        }
    )
    assert list(streaming["ttft_percentiles"].values()) == approx([200] * 7)  # not from the empty chunk, nor the queue
    assert (streaming["avg_tpot_ms"], streaming["token_output_speed_tok_s"]) == approx((10, 100))
    assert report["dataset"]["seq_len_stats"]["maximum"] == 111


def test_a_percentile_is_the_sorted_value_at_the_floor():
    expected = {"p50": 100, "p90": 180, "p95": 190, "p99": 198, "minimum": 0, "maximum": 199, "average": 99.5}
    assert percentiles(reversed(range(200))) == expected
    assert set(percentiles([7]).values()) == {7}


def test_a_single_token_has_no_time_per_token():
    streaming = measure([request(1)])[0]["streaming_metrics"]
    assert streaming["avg_ttft_ms"] == approx(200) and streaming["avg_tpot_ms"] is None


def test_arrivals_are_poisson_and_do_not_wait_for_replies():
    times = list(itertools.islice(arrivals_s(50, 0), 500))
    assert stats.kstest([b - a for a, b in itertools.pairwise(times)], "expon", (0, 1 / 50)).pvalue > 0.01
    _, trace, backend = measure([request()] * 500, None, 50)
    assert [record.start_s for record in trace.records] == approx(times)
    assert backend.most_in_flight > 15


@pytest.mark.parametrize(
    ("action", "status", "cause"),
    [
        (FAIL, "error", "illegal memory access"),
        (STALL, "timeout", "Nothing arrived for 5 s"),
        (SHORT, "wrong_length", "too few"),
        (ENDLESS, "wrong_length", "too many"),
    ],
)
def test_one_failure_makes_the_run_invalid(action, status, cause):
    report, *_ = measure([request(), request(first=action), request()], 1, timeout_s=5)
    assert not report["valid"] and report["status"]["num_failed"] == 1
    assert {end: count for end, count in report["status"]["requests"].items() if count} == {"ok": 2, status: 1}
    assert cause in report["status"]["errors"][0]
    assert report["request_info"]["avg_output_length"] == 11


def test_stopping_on_the_end_token_is_no_failure():
    report, *_ = measure([request(first=STOP)])
    assert report["valid"] and report["request_info"]["avg_output_length"] == 2


@pytest.mark.parametrize(("works_for_s", "status"), [(100, "ok"), (3, "timeout")])
def test_an_engine_that_counts_new_tokens_is_not_silent(works_for_s, status):
    backend = Scripted(Setup("m", "m", {"first_s": 10}))
    backend.stats = lambda: {"generated_tokens": int(min(asyncio.get_running_loop().time(), works_for_s) * 10)}
    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
        assert runner.run(Driver(backend, 1).run([request()], Load())).records[0].status == status


def test_long_outputs_and_idle_gaps_are_not_timeouts():
    assert measure([request(300)] * 4, None, 0.1, timeout_s=1)[0]["valid"]


def test_a_dead_backend_is_given_up_on():
    report, trace, _ = measure([request(first=STALL)] * 100, 2, timeout_s=5)
    assert trace.gave_up and report["status"]["requests"]["timeout"] == 6
    assert report["status"]["requests"]["unfinished"] == 94
    assert report["performance"]["system_output_throughput_tok_s"] is None


def test_a_stop_keeps_what_finished_and_cancels_the_rest():
    report, _, backend = measure([request()] * 10, 2, stop_at_s=0.65)
    assert not report["valid"] and report["status"]["partial"] and report["status"]["num_failed"] == 0
    assert (report["status"]["requests"]["ok"], backend.cancelled) == (4, 2)


def test_the_share_of_the_limit_is_given_only_where_it_is_known():
    def performance(device, dtype="bfloat16"):
        facts, requests = Facts(device=device, dtype=dtype, kv_cache_dtype=dtype), [Request([50] * 128, 256)] * 3
        return measure(requests, 1, facts=facts, model=open_model("llama-3.1-8b"))[0]["performance"]

    known = performance("NVIDIA H100 80GB HBM3")
    assert known["device_limit_tok_s"] == approx(206, abs=1)
    assert known["share_of_device_limit"] == approx(256 / 2.75 / 206, rel=0.01)
    assert performance("NVIDIA A10")["share_of_device_limit"] is None
    assert performance("NVIDIA H100 80GB HBM3", "float32")["share_of_device_limit"] is None
