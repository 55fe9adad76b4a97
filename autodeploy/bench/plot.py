"""Draws throughput against per-user speed, and latency percentiles."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autodeploy.bench.files import writing
from autodeploy.bench.load import Load
from autodeploy.bench.report import Report
from autodeploy.bench.runs import describe_load
from autodeploy.bench.tables import load_of, lookup
from autodeploy.errors import unknown_name
from autodeploy.extras import require_extra

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # distinct to the colour-blind
_PANELS = {
    "Request latency, ms": "performance.request_latency_percentiles_ms",
    "Time to first token, ms": "streaming_metrics.ttft_percentiles",
    "Time per output token, ms": "streaming_metrics.tpot_percentiles",
}
_MARKS = {"p50": "o", "p90": "_", "p99": "^"}


def require_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise unknown_name("plot format", path.suffix, _FORMATS)
    require_extra("bench", "--plot", "matplotlib")


def write_plot(path: Path, reports: Sequence[Report]) -> None:
    with writing(path):
        draw(reports).savefig(path, dpi=130)


def draw(reports: Sequence[Report]) -> Any:
    """Invalid runs are named, and not drawn."""
    from matplotlib.figure import Figure

    valid = [report for report in reports if report["valid"]]
    names = dict.fromkeys(report["engine"]["backend"] for report in valid)
    series = {name: [report for report in valid if report["engine"]["backend"] == name] for name in names}
    panels = {title: path for title, path in _PANELS.items() if any(lookup(one, f"{path}.p50") for one in valid)}
    rows = 2 if len(panels) > 1 else 1
    figure = Figure(figsize=(12, 4.6 * rows), layout="constrained")
    figure.suptitle(_title(reports), parse_math=False)
    first, *others = (figure.add_subplot(rows, 2, index + 1) for index in range(len(panels) + 1))
    _draw_throughput(first, series)
    for axes, (title, path) in zip(others, panels.items(), strict=True):
        _draw_percentiles(axes, series, list(dict.fromkeys(map(load_of, valid))), title, path)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="both" if axes is first else "y", alpha=0.25)
    return figure


def _title(reports: Sequence[Report]) -> str:
    engines, data = [report["engine"] for report in reports], reports[0]["dataset"]
    weights = " (random weights)" if any(engine["random_weights"] for engine in engines) else ""
    title = f"{engines[0]['model']}{weights} on {data['workload'] or Path(data['dataset_path']).name}"
    devices = "; ".join(dict.fromkeys(filter(None, (engine["device"] for engine in engines))))
    failed = dict.fromkeys(report["engine"]["backend"] for report in reports if not report["valid"])
    left_out = failed and f"Invalid or partial runs are left out: {', '.join(failed)}"
    return "\n".join(line for line in (title, devices, left_out) if line)


def _draw_throughput(axes: Any, series: dict[str, list[Report]]) -> None:
    for index, (name, reports) in enumerate(series.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        place = {"xytext": (-5, -11), "ha": "right"} if index % 2 else {"xytext": (5, 5)}
        xs = [report["performance"]["output_throughput_per_user_tok_s"] for report in reports]
        ys = [report["performance"]["system_output_throughput_tok_s"] for report in reports]
        axes.plot(xs, ys, "o-", color=colour, label=name)
        for x, y, report in zip(xs, ys, reports, strict=True):
            axes.annotate(_short(load_of(report)), (x, y), textcoords="offset points", color=colour, size=8, **place)
    axes.update_datalim([(0, 0)])
    axes.margins(0.1)
    axes.set(xlabel="Output tokens/s per user", ylabel="Output tokens/s", xlim=(0, None), ylim=(0, None))
    axes.set_title("Throughput against per-user speed; points are labelled by load", size=11)
    if series:
        axes.legend()


def _draw_percentiles(axes: Any, series: dict[str, list[Report]], loads: list[Load], title: str, path: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    for index, reports in enumerate(series.values()):
        colour, shift = _COLOURS[index % len(_COLOURS)], 0.5 * (index - (len(series) - 1) / 2) / len(series)
        for report in (report for report in reports if lookup(report, f"{path}.p50")):
            x, block = loads.index(load_of(report)) + shift, lookup(report, path)
            axes.vlines(x, block["p50"], block["p99"], color=colour)
            for key, mark in _MARKS.items():
                axes.plot(x, block[key], mark, color=colour, markersize=11 if mark == "_" else 6)
    for key, mark in reversed(_MARKS.items()):
        axes.plot([], [], mark, color="0.3", label=key)
    axes.legend()
    low, high = axes.dataLim.intervaly
    if high > 20 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    else:
        axes.set_ylim(0, 1.1 * high)
    by_rate = any(load.request_rate for load in loads)
    axes.set_xticks(
        range(len(loads)), [describe_load(one).replace(", ", "\n") if by_rate else _short(one) for one in loads]
    )
    axes.set(xlabel="Load" if by_rate else "Concurrency", xlim=(-0.5, len(loads) - 0.5))
    axes.set_title(title, size=11)


def _short(load: Load) -> str:
    parts = (load.concurrency and str(load.concurrency), load.request_rate and f"{load.request_rate:g}/s")
    return ", ".join(part for part in parts if part) or "all"
