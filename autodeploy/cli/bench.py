"""`autodeploy bench --model MODEL COMMAND`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autodeploy.cli.bench_dataset import chosen_model, prepare_dataset
from autodeploy.cli.engine_flags import flag, read_config, with_engine_flags
from autodeploy.errors import OptionError

Many = list[str] | None
Backends = Annotated[
    Many,
    flag("backend", "autodeploy, transformers, vllm, openai or a plug-in. Several run side by side.", metavar="NAME"),
]
ReportPath = Annotated[Path | None, flag("report_json", "Write the report here.", rich_help_panel="Files")]

bench = typer.Typer(help="Measure this engine and others, as trtllm-bench does.", no_args_is_help=True)


@bench.callback()
def _choose_model(
    context: typer.Context,
    model: Annotated[
        str, typer.Option("--model", "-m", help="A Hub id, a folder, or a name such as llama-3.1-8b.")
    ] = "",
    model_path: Annotated[str | None, flag("model_path", "Where the model's files are, if not at --model.")] = None,
) -> None:
    context.obj = model, model_path  # checked by each command, so that its --help needs no model


def _file(name: str, description: str) -> Any:
    return flag(name, description, rich_help_panel="Files")


def _engine(name: str, description: str) -> Any:
    return flag(name, description, rich_help_panel="Engine")


@with_engine_flags
def _measure(
    context: typer.Context,
    *,
    dataset: Annotated[Path | None, flag("dataset", "A file with a JSON request on each line.")] = None,
    workload: Annotated[str | None, flag("workload", "Instead: short, long-prompt, mixed, batch-1, ...")] = None,
    backend: Backends = None,
    url: Annotated[str | None, flag("url", "The server for the openai backend.")] = None,
    api_key: Annotated[str | None, flag("api_key", "Its key.", envvar="AUTODEPLOY_BENCH_API_KEY")] = None,
    num_requests: Annotated[int, flag("num_requests", "How many to send. 0: all.")] = 0,
    warmup: Annotated[int, flag("warmup", "Requests to send first, untimed.", min=0)] = 2,
    concurrency: Annotated[Many, flag("concurrency", "The most in flight. 1,8,64 sweeps.", metavar="N")] = None,
    request_rate: Annotated[Many, flag("request_rate", "Poisson arrivals a second, or a list.", metavar="N")] = None,
    streaming: Annotated[bool, flag("streaming", "Stream, and report the times to and between tokens.")] = False,
    eos_id: Annotated[int, flag("eos_id", "A token that ends an output early. -1: none.", min=-1)] = -1,
    seed: Annotated[int | None, flag("seed", "For arrivals and a workload's ids. Default: a fresh one.")] = None,
    timeout: Annotated[float, flag("timeout", "Seconds of silence after which requests fail.")] = 600,
    report_json: ReportPath = None,
    output_json: Annotated[Path | None, _file("output_json", "Write each request's output here.")] = None,
    iteration_log: Annotated[Path | None, _file("iteration_log", "Write counters here, ten times a second.")] = None,
    plot: Annotated[Path | None, _file("plot", "Draw the results in this .png, .svg or .pdf.")] = None,
    extra_llm_api_options: Annotated[Path | None, _engine("extra_llm_api_options", "The same as --config.")] = None,
    kv_cache_free_gpu_mem_fraction: Annotated[
        float | None, _engine("kv_cache_free_gpu_mem_fraction", "The cache's share of free memory. Default: 0.9.")
    ] = None,
    options: dict[str, Any],
) -> None:
    from autodeploy.bench import files
    from autodeploy.bench import plot as plotting
    from autodeploy.bench.options import merge_options
    from autodeploy.bench.plan import Subject, make_loads, make_plan
    from autodeploy.bench.report import build_report, combine
    from autodeploy.bench.runs import run_plan
    from autodeploy.bench.tables import print_reports
    from autodeploy.validation import number

    flags: dict[str, Any] = {}
    if kv_cache_free_gpu_mem_fraction is not None:
        flags["kv_cache_config"] = {"free_gpu_memory_fraction": kv_cache_free_gpu_mem_fraction}
    options = merge_options(read_config(extra_llm_api_options) if extra_llm_api_options else {}, options, flags)
    subject = Subject(*chosen_model(context), _backends(backend), options, url, api_key)
    is_latency = context.info_name == "latency"
    slots = _listed("--concurrency", concurrency, int) or [1] * is_latency
    loads = make_loads(slots, _listed("--request_rate", request_rate, float))
    if plot:
        plotting.require_plot(plot)
    config = context.params["config"] and Path(context.params["config"])
    files.require_writable([report_json, output_json, iteration_log, plot], [dataset, extra_llm_api_options, config])
    timeout_s = number("--timeout", timeout, 0, 1e9, above_low=True)
    kept = {"keep_outputs": bool(output_json), "keep_samples": bool(iteration_log)}
    plan = make_plan(subject, loads, dataset, workload, num_requests, seed, warmup=warmup, timeout_s=timeout_s, **kept)
    longest = max(map(plan.model.seq_len, plan.points[0][1]))
    setups = subject.setups(plan.model, max_seq_len=longest, streaming=streaming or is_latency, eos_id=eos_id)

    runs = run_plan(plan, setups)
    reports = [build_report(plan, run) for run in runs]
    print_reports(reports)
    if report_json:
        files.write_json(report_json, combine(reports))
    if iteration_log:
        files.write_samples(iteration_log, runs)
    if output_json:
        files.write_outputs(output_json, runs, plan.model, options)
    if plot:
        plotting.write_plot(plot, reports)
    raise _exit(reports)


@with_engine_flags
def startup(
    context: typer.Context, *, backend: Backends = None, report_json: ReportPath = None, options: dict[str, Any]
) -> None:
    """Time from process start to first token, cold and warm, by phase."""
    from autodeploy.bench import files
    from autodeploy.bench.plan import Subject
    from autodeploy.bench.report import combine
    from autodeploy.bench.startup_report import compare_starts, print_starts

    if "openai" in _backends(backend):
        raise OptionError("A server is already running, so its start-up cannot be timed. Remove --backend openai.")
    subject = Subject(*chosen_model(context), _backends(backend), options)
    files.require_writable([report_json], [context.params["config"] and Path(context.params["config"])])
    reports = compare_starts(subject)
    print_starts(reports)
    if report_json:
        files.write_json(report_json, combine(reports))
    raise _exit(reports)


def _backends(values: Many) -> list[str]:
    return _listed("--backend", values, str) or ["autodeploy"]


def _listed[T](name: str, values: Many, kind: Callable[[str], T]) -> list[T]:
    """A flag may be repeated, and each value may be a list with commas."""
    try:
        return [kind(item) for value in values or () for item in value.replace(",", " ").split()]
    except ValueError:
        raise OptionError(f"{name} must be a number or a list such as 1,8,64, not {values}.") from None


def _exit(reports: Sequence[dict[str, Any]]) -> typer.Exit:
    interrupted = any(report["status"]["partial"] for report in reports)
    return typer.Exit(130 if interrupted else 0 if all(report["valid"] for report in reports) else 1)


bench.command("throughput", help="Send every request at once, or at a given concurrency or rate.")(_measure)
bench.command("latency", help="The same, streaming, and one request at a time unless --concurrency is given.")(_measure)
bench.command()(startup)
bench.add_typer(prepare_dataset, name="prepare-dataset")
