"""What the HTTP server costs: the same streamed loads through `autodeploy serve` and in process."""

import asyncio
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autodeploy.bench import metrics
from autodeploy.bench.backends import closing, load_backend
from autodeploy.bench.load import Driver, Load, Record
from autodeploy.bench.options import merge_options
from autodeploy.bench.protocol import Backend, Setup
from autodeploy.bench.reference import WORKLOADS, Shape
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import EngineError

MODELS = ("llama-3.1-8b", "qwen3-0.6b")
COLUMNS = ("Model", "Concurrency", "Measure", "In process", "Through the server")
_CONCURRENCY, _SMALL_CONCURRENCY = 256, 8
_MAX_SEQ_LEN, _CACHE_TOKENS_EACH, _TIMEOUT_S = 512, 320, 60.0
_FIRST_TOKENS = Shape(32, (128, 128), (4, 4))
_ENDLESS_STRING = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 4000}}}
_GUIDED = {"extra_body": {"ignore_eos": None, "stop_token_ids": None, "response_format": _ENDLESS_STRING}}


def measure(job: Job) -> None:
    """The two engines start together and share the device, but only one works at a time. Only the server makes text."""
    slots, folder = _SMALL_CONCURRENCY if job.small else _CONCURRENCY, _write_model(job)
    cache = {"enable_block_reuse": False, "max_tokens": slots * _CACHE_TOKENS_EACH}
    sizes = {"max_batch_size": slots, "max_seq_len": _MAX_SEQ_LEN, "kv_cache_config": cache}
    options = merge_options(sizes | {"skip_loading_weights": True}, job.overrides)
    with (
        _server(folder, options) as server,
        closing(load_backend("autodeploy")(Setup(job.name, folder, options, streaming=True))) as inside,
        asyncio.Runner() as runner,  # a client's connections belong to one event loop
    ):
        url = _url_when_ready(server)
        plain = load_backend("openai")(Setup(folder, folder, streaming=True, url=url))
        # A grammar rules out ignore_eos, so an output may end early.
        guided = load_backend("openai")(Setup(folder, folder, _GUIDED, streaming=True, eos_id=0, url=url))
        gc.freeze()  # as the server does: a full collection would stall every stream

        def run(backend: Backend, shape: Shape, concurrency: int) -> list[Record]:
            trace = runner.run(Driver(backend, _TIMEOUT_S).run(job.requests(shape, "serving"), Load(concurrency)))
            if failed := [record for record in trace.records if record.status != "ok"]:
                raise EngineError(f"{len(failed)} requests failed. {failed[0].error}")
            return trace.records

        def rate_tok_s(backend: Backend, waves: int) -> float:
            run(backend, _FIRST_TOKENS, slots)  # warms up
            records = run(backend, WORKLOADS["short"]._replace(num_requests=waves * slots), slots)
            return metrics.performance(records, 1)["system_output_throughput_tok_s"]

        ours, served = rate_tok_s(inside, 4), rate_tok_s(plain, 4)
        print_row(job.name, slots, "Output tokens/s", f"{ours:,.0f}", f"{served:,.0f} ({served / ours:.0%})")
        times = (metrics.streaming_metrics(run(one, _FIRST_TOKENS, 1))["ttft_percentiles"] for one in (inside, plain))
        print_row(job.name, 1, "Median time to first token", *(f"{ms['p50']:.1f} ms" for ms in times))
        bound = rate_tok_s(guided, 1)
        print_row(job.name, slots, "Output tokens/s, with a JSON schema", "-", f"{bound:,.0f} ({bound / ours:.0%})")


def _write_model(job: Job) -> str:
    """The config, and a made-up tokenizer over its whole vocabulary."""
    from autodeploy.bench.checkpoint import made_up_tokenizer

    folder = job.scratch / "served"
    made_up_tokenizer(job.model.config["vocab_size"]).save_pretrained(folder)
    shutil.copy(Path(job.model.folder or job.model.path, "config.json"), folder)
    return str(folder)


@contextmanager
def _server(folder: str, options: dict[str, Any]) -> Iterator["subprocess.Popen[str]"]:
    (config := Path(folder, "options.yaml")).write_text(json.dumps(options))
    command = [sys.executable, "-P", "-m", "autodeploy", "serve", folder, "--port", "0", "--config", str(config)]
    environment = {name: value for name, value in os.environ.items() if name != "AUTODEPLOY_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as server:
        try:
            yield server
        finally:
            server.kill()


def _url_when_ready(server: "subprocess.Popen[str]") -> str:
    for line in server.stdout or ():
        if match := re.search(r" is ready at (http://\S+)", line):
            return match[1]
    raise EngineError(f"The server exited with status {server.wait()} before it was ready.")
