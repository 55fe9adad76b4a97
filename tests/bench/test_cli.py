import json
import os
import re

import pytest
from bench import mock_server as mock
from bench.scripted import CRASH, FAIL

from autodeploy.bench.plot import draw

RUN = "throughput --dataset data.jsonl --report_json report.json"
TRTLLM_KEYS = {
    "engine": "model model_path version backend dtype kv_cache_dtype quantization",
    "world_info": "tp_size pp_size ep_size world_size max_batch_size max_num_tokens scheduling_policy "
    "kv_cache_percentage",
    "request_info": "num_requests avg_num_concurrent_requests avg_input_length avg_output_length",
    "performance": "total_latency_ms avg_request_latency_ms request_throughput_req_s system_output_throughput_tok_s "
    "system_total_throughput_tok_s output_throughput_per_user_tok_s output_throughput_per_gpu_tok_s "
    "request_latency_percentiles_ms",
    "streaming_metrics": "token_output_speed_tok_s avg_ttft_ms avg_tpot_ms ttft_percentiles tpot_percentiles "
    "gen_tps_percentiles",
    "dataset": "isl_stats osl_stats seq_len_stats num_requests dataset_path",
}


def test_an_encoders_prompt_does_not_count_towards_max_seq_len(bench, dataset, workspace):
    dataset(50)
    (workspace / "model" / "config.json").write_text('{"vocab_size": 100, "is_encoder_decoder": true}')
    assert "the longest request has 6 tokens" in bench(f"{RUN} --max_seq_len 5").code


def test_a_trtllm_bench_command_line(bench, dataset, workspace):
    dataset(50, 50, 50)
    config = "max_batch_size: 1\r\n\r\ndtype: half\r\nkv_cache_config:\r\n  tokens_per_block: 32"
    (workspace / "extra.yaml").write_bytes(config.encode("utf-8-sig"))
    result = bench(
        f"--model_path model {RUN} --backend scripted --extra_llm_api_options extra.yaml --max_batch_size 8 "
        "--max_num_tokens 64 --max_seq_len 99 --kv_cache_free_gpu_mem_fraction 0.5 --num_requests 2 --warmup 1 "
        "--concurrency -1 --streaming --eos_id -1 --tp 1 --ep 1 --iteration_log log.jsonl",
        model="org/name",
    )
    assert result.code == 0 and result.report["valid"] and result.report["request_info"]["num_requests"] == 2
    for section, keys in TRTLLM_KEYS.items():
        assert set(keys.split()) <= result.report[section].keys()
    assert result.report["engine"]["settings"] == {
        "dtype": "half",
        "max_batch_size": 8,
        "max_num_tokens": 64,
        "max_seq_len": 99,
        "kv_cache_config": {"tokens_per_block": 32, "free_gpu_memory_fraction": 0.5},
        "tensor_parallel_size": 1,
        "moe_expert_parallel_size": 1,
    }
    last = json.loads((workspace / "log.jsonl").read_text().splitlines()[-1])
    assert (last["ended"], last["output_tokens"], last["running"]) == (2, 8, 0)


def test_latency_streams_one_request_at_a_time(bench):
    result = bench("latency --workload batch-1 --backend scripted --warmup 0 --report_json report.json", "qwen3-0.6b")
    assert result.code == 0 and "TTFT" in result.out and "RANDOM weights" in result.out
    assert result.report["load"]["concurrency"] == 1 and result.report["engine"]["random_weights"]


def test_a_sweep_of_two_backends(bench, workspace):
    (workspace / "config.yaml").write_text("gap_s: 0\nfirst_s: 0\nbackends: {other: {first_s: 0.001}}")
    result = bench(
        "throughput --workload batch-8 --num_requests 3 --backend scripted --backend other --concurrency 1,3 "
        "--streaming --config config.yaml --report_json report.json --output_json out.json --plot plot.png",
        model="qwen3-0.6b",
    )
    runs = result.report["runs"]
    assert result.code == 0 and result.report["valid"]
    points = [
        (run["engine"]["backend"], run["engine"]["settings"]["first_s"], run["load"]["concurrency"]) for run in runs
    ]
    assert points == [("scripted", 0, 1), ("scripted", 0, 3), ("other", 0.001, 1), ("other", 0.001, 3)]
    assert len({run["engine"]["version"] for run in runs} | {str(os.getpid())}) == 3  # the version is a process id
    outputs = [run["outputs"] for run in json.loads((workspace / "out.json").read_text())["runs"]]
    assert outputs[:2] == outputs[2:] and outputs[0] != outputs[1]
    rates = [run["performance"]["system_output_throughput_tok_s"] for run in runs]
    assert re.findall(r"(\d\S*)x", result.out) == [f"{rates[index] / rates[index + 2]:.2f}" for index in (0, 1)]

    assert (workspace / "plot.png").read_bytes().startswith(b"\x89PNG")
    runs[3]["valid"] = False
    figure = draw(runs)
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [rates[:2], rates[2:3]]
    assert len(figure.axes) == 4 and "left out: other" in figure.get_suptitle()


def test_failures_show_everywhere_and_earn_no_ratio(bench, dataset):
    dataset(50, FAIL, FAIL)
    result = bench(f"{RUN} --backend metronome,scripted --warmup 0")
    example, failed = result.report["runs"]
    assert result.code == 1 and example["valid"] and not (failed["valid"] or result.report["valid"])
    assert "INVALID (scripted, all at once): 1 ok, 2 error" in result.out
    assert "2 x RuntimeError: an illegal memory access" in result.out
    assert not re.search(r"\dx", result.out)


def test_a_backend_that_dies_or_cannot_load_does_not_stop_the_next(bench, dataset, workspace):
    dataset(CRASH)
    result = bench(f"{RUN} --backend scripted,broken,metronome --plot plot.svg")
    crashed, broken, example = result.report["runs"]
    assert result.code == 1 and example["valid"] and (workspace / "plot.svg").exists()
    assert "killed by signal 9" in crashed["status"]["errors"][0]
    assert "No module named 'no_such_engine'" in broken["status"]["errors"][0]


def test_an_option_that_a_backend_cannot_honour_is_an_error(bench, dataset, server):
    dataset(mock.WELL)
    result = bench(f"{RUN} --backend openai --url {server.url} --max_batch_size 4")
    assert result.code == 1 and "cannot honour max_batch_size" in result.out and not server.requests


def test_a_second_run_against_one_server_reports_its_hits(bench, dataset, server, workspace):
    dataset(mock.WELL, mock.WELL)
    command = f"{RUN} --backend openai --url {server.url} --api_key secret --warmup 0"
    assert bench(command, "served-name").report["performance"]["prefix_hit_rate"] == 0
    again = bench(command, "served-name")
    assert again.report["performance"]["prefix_hit_rate"] == 1 and "100.0% of the prompt tokens" in again.out
    assert "secret" not in again.out + again.err + (workspace / "report.json").read_text()


def test_a_workload_finds_the_cache_cold_after_warm_up_and_other_runs(bench, server):
    command = f"throughput --workload batch-1 --backend openai --url {server.url} --concurrency 1,2"
    assert [bench(command, "qwen3-0.6b").code for _ in range(2)] == [0, 0]
    assert len({tuple(request["prompt"][:16]) for request in server.requests}) == len(server.requests) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("throughput", "Give either --dataset FILE or --workload NAME"),
        (f"{RUN} --workload short", "Give either"),
        ("throughput --workload shrot", "Did you mean 'short'"),
        ("throughput --dataset none.jsonl", "Cannot read none.jsonl"),
        ("throughput --dataset bad.yaml", "bad.yaml, line 1: Not JSON"),
        (f"{RUN} --config bad.yaml", "bad.yaml.*line 2"),
        (f"{RUN} --config sections.yaml", "Did you mean 'vllm'"),
        (f"{RUN} --backend vlm", "Did you mean 'vllm'"),
        (f"{RUN} --backend autodeploy,pytorch", "named twice"),
        (f"{RUN} --backend openai", "needs --url"),
        ("startup --backend openai", "cannot be timed"),
        (f"{RUN} --url x", "Add --backend openai"),
        (f"{RUN} --concurrency 1,x", "--concurrency must be a number"),
        (f"{RUN} --concurrency 0", "--concurrency must be an integer of at least 1"),
        (f"{RUN} --request_rate nan", "--request_rate must be a number above 0"),
        (f"{RUN} --timeout 0", "--timeout must be"),
        (f"{RUN} --eos_id 100", "--eos_id must be an integer from -1 to 99"),
        (f"{RUN} --max_seq_len 34", "the longest request has 35 tokens"),
        (f"{RUN} --plot plot.bmp", "Unknown plot format"),
        (f"{RUN} --output_json model", "Cannot write model"),
        (f"{RUN} --output_json data.jsonl", "would be overwritten"),
    ],
)
def test_a_mistake_is_reported_before_any_backend_starts(bench, dataset, workspace, arguments, message):
    dataset(50)
    (workspace / "bad.yaml").write_text("a: 1\nb: c: d")
    (workspace / "sections.yaml").write_text("backends: {vlm: {}}")
    result = bench(arguments)
    assert re.search(message, result.code) and "Benchmarking" not in result.err and result.report is None


def test_startup_times_a_cold_and_a_warm_process(bench, workspace):
    (workspace / "model" / "model.safetensors").touch()
    result = bench("startup --backend scripted,broken --report_json report.json")
    timed, broken = result.report["runs"]
    assert result.code == 1 and timed["valid"] and "The cold start failed" in broken["status"]["errors"][0]
    for kind in ("cold", "warm"):
        assert sum(timed["startup"][kind]["phases_s"].values()) == pytest.approx(timed["startup"][kind]["total_s"])
