"""Reports as text for the terminal."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column, Table

from autodeploy.bench.load import Load
from autodeploy.bench.report import Report
from autodeploy.bench.runs import describe_load


class Row(NamedTuple):
    label: str
    path: str
    compared: int = 0
    """1: more is better. -1: less is. 0: it has no ratio."""
    style: str = ""


_OUTPUT = Row("Output tokens/s", "performance.system_output_throughput_tok_s", 1)
_PER_USER = Row("Tokens/s per user", "performance.output_throughput_per_user_tok_s", 1)


def _times(label: str, path: str) -> list[Row]:
    return [Row(f"{label} {key}, ms", f"{path}.{key}", -1) for key in ("average", "p50", "p99")]


_LATENCY = _times("Latency", "performance.request_latency_percentiles_ms")
_TTFT = _times("TTFT", "streaming_metrics.ttft_percentiles")
_ACCEPTANCE = Row("Acceptance length", "decoding_stats.acceptance_length")
_ROWS = [
    _OUTPUT,
    Row("Total tokens/s", "performance.system_total_throughput_tok_s", 1),
    Row("Requests/s", "performance.request_throughput_req_s", 1),
    _PER_USER,
    Row("Share of the device's limit", "performance.share_of_device_limit", style=".0%"),
    Row("Total time, ms", "performance.total_latency_ms", -1),
    *_LATENCY,
    *_TTFT,
    *_times("TPOT", "streaming_metrics.tpot_percentiles"),
    Row("Mean concurrency", "request_info.avg_num_concurrent_requests"),
    Row("Prefix hit rate", "performance.prefix_hit_rate", style=".1%"),
    _ACCEPTANCE,
    Row("Drafted tokens accepted", "decoding_stats.draft_acceptance_rate", style=".1%"),
]
_SWEEP_ROWS = [_OUTPUT, _PER_USER, _LATENCY[1], _LATENCY[2], _TTFT[1], _ACCEPTANCE]


def lookup(report: Report, path: str) -> Any:
    value: Any = report
    for key in path.split("."):
        value = (value or {}).get(key)
    return value


def load_of(report: Report) -> Load:
    return Load(report["load"]["concurrency"], report["load"]["request_rate"])


def print_reports(reports: Sequence[Report]) -> None:
    data, loads = reports[0]["dataset"], list(dict.fromkeys(map(load_of, reports)))
    lengths = f"{data['isl_stats']['average']:,.0f} tokens in and {data['osl_stats']['average']:,.0f} out"
    print(f"\n{reports[0]['engine']['model']} on {data['workload'] or data['dataset_path']}")
    print(f"Requests: {data['num_requests']:,}, averaging {lengths}")
    for backend in dict.fromkeys(report["engine"]["backend"] for report in reports):
        print(describe_engine(next(report for report in reports if report["engine"]["backend"] == backend)))
    show(_sweep(reports, loads) if len(loads) > 1 else _side_by_side(reports))
    for report in reports:
        for line in _notes(report):
            print(line)


def describe_engine(report: Report) -> str:
    engine = report["engine"]
    weights = {True: "RANDOM weights", False: "real weights", None: None}[engine["random_weights"]]
    sizes = {name: lookup(report, f"world_info.{name}") for name in ("max_batch_size", "max_num_tokens")}
    settings = {**sizes, "max_seq_len": engine["max_seq_len"], **engine["settings"]}
    parts = [engine["device"], engine["dtype"], engine["quantization"], weights]
    parts += [f"{name}={value}" for name, value in settings.items() if isinstance(value, str | int | float)]
    name = " ".join(filter(None, (engine["backend"], engine["version"])))
    return f"{name}: {'; '.join(filter(None, parts)) or 'did not start'}"


def new_table(*headers: str) -> Table:
    columns = (Column(header, justify="right" if index else "left") for index, header in enumerate(headers))
    return Table(*columns, box=None, pad_edge=False)


def show(table: Table) -> None:
    print()
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
    print()


def ratio(first: Report, other: Report, path: str, compared: int) -> str:
    """How many times better the first is. An invalid run is compared with nothing."""
    ours, theirs = lookup(first, path), lookup(other, path)
    if not (compared and first["valid"] and other["valid"] and ours and theirs):
        return ""
    return f"{(ours / theirs) ** compared:.2f}x"


def ratio_headers(reports: Sequence[Report]) -> list[str]:
    first, *others = (report["engine"]["backend"] for report in reports)
    return [f"{first} vs {name}" for name in others]


def _cell(report: Report, row: Row) -> str:
    if (value := lookup(report, row.path)) is None:
        return "-"
    return format(value, row.style or (",.0f" if value >= 1000 else ".1f" if value >= 10 else ".2f"))


def _verdict(report: Report) -> str:
    return "valid" if report["valid"] else "PARTIAL" if report["status"]["partial"] else "INVALID"


def _succeeded(report: Report) -> str:
    return f"{report['status']['requests']['ok']:,} of {report['status']['num_requests']:,}"


def _present(rows: Sequence[Row], reports: Sequence[Report]) -> list[Row]:
    return [row for row in rows if any(lookup(report, row.path) is not None for report in reports)]


def _side_by_side(reports: Sequence[Report]) -> Table:
    names = [report["engine"]["backend"] for report in reports]
    table = new_table(describe_load(load_of(reports[0])).capitalize(), *names, *ratio_headers(reports))
    table.add_row("Result", *map(_verdict, reports))
    table.add_row("Requests that succeeded", *map(_succeeded, reports))
    for row in _present(_ROWS, reports):
        ratios = (ratio(reports[0], other, row.path, row.compared) for other in reports[1:])
        table.add_row(row.label, *(_cell(report, row) for report in reports), *ratios)
    return table


def _sweep(reports: Sequence[Report], loads: Sequence[Load]) -> Table:
    rows, names = _present(_SWEEP_ROWS, reports), list(dict.fromkeys(one["engine"]["backend"] for one in reports))
    compared = [f"{names[0]} vs this"] if len(names) > 1 else []
    table = new_table("Load", "Backend", "Result", *(row.label for row in rows), *compared)
    for load in loads:
        first, *others = (report for report in reports if load_of(report) == load)
        for report in (first, *others):
            label, name = describe_load(load) if report is first else "", report["engine"]["backend"]
            ratios = [] if report is first else [ratio(first, report, _OUTPUT.path, 1)]
            table.add_row(label, name, _verdict(report), *(_cell(report, row) for row in rows), *ratios)
    return table


def _notes(report: Report) -> Iterator[str]:
    status, name = report["status"], f"{report['engine']['backend']}, {describe_load(load_of(report))}"
    if not report["valid"]:
        counts = ", ".join(f"{count:,} {end.replace('_', ' ')}" for end, count in status["requests"].items() if count)
        caveat = " The figures cover only those that succeeded." if status["requests"]["ok"] else ""
        yield f"{_verdict(report)} ({name}): {'interrupted with ' * status['partial']}{counts}.{caveat}"
    yield from (f"  {error}" for error in status["errors"])
    yield from (f"Warning ({name}): {warning}" for warning in status["warnings"])
