"""trtllm-bench's figures, from the records of the requests that succeeded. One that has no data is None."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from autodeploy.bench.load import Record

PERCENTILES = (50, 90, 95, 99)


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    ordered = sorted(values)
    if not ordered:
        return dict.fromkeys([*(f"p{q}" for q in PERCENTILES), "minimum", "maximum", "average"])
    ranks = {f"p{q}": ordered[len(ordered) * q // 100] for q in PERCENTILES}
    return {**ranks, "minimum": ordered[0], "maximum": ordered[-1], "average": fmean(ordered)}


def request_info(records: Sequence[Record]) -> dict[str, Any]:
    return {
        "num_requests": len(records),
        "avg_num_concurrent_requests": _ratio(sum(map(_latency_s, records)), _span_s(records)),
        "avg_input_length": _ratio(sum(record.input_tokens for record in records), len(records)),
        "avg_output_length": _ratio(sum(record.output_tokens for record in records), len(records)),
    }


def performance(records: Sequence[Record], world_size: int) -> dict[str, Any]:
    span_s, latencies = _span_s(records), percentiles(1000 * _latency_s(record) for record in records)
    inputs, outputs = sum(one.input_tokens for one in records), sum(one.output_tokens for one in records)
    speeds = [record.output_tokens / _latency_s(record) for record in records if _latency_s(record)]
    return {
        "total_latency_ms": 1000 * span_s if records else None,
        "avg_request_latency_ms": latencies["average"],
        "request_throughput_req_s": _ratio(len(records), span_s),
        "system_output_throughput_tok_s": _ratio(outputs, span_s),
        "system_total_throughput_tok_s": _ratio(inputs + outputs, span_s),
        "output_throughput_per_user_tok_s": _ratio(sum(speeds), len(speeds)),
        "output_throughput_per_gpu_tok_s": _ratio(outputs, span_s * world_size),
        "request_latency_percentiles_ms": latencies,
    }


def streaming_metrics(records: Sequence[Record]) -> dict[str, Any]:
    """An output that came all at once has no time per token."""
    timed = [(record, record.first_token_s) for record in records if record.first_token_s is not None]
    gaps_ms = [
        1000 * (record.finish_s - first_s) / (record.output_tokens - 1)
        for record, first_s in timed
        if record.deliveries > 1 and record.output_tokens > 1
    ]
    ttft = percentiles(1000 * (first_s - record.start_s) for record, first_s in timed)
    tpot, speeds = percentiles(gaps_ms), percentiles(1000 / gap_ms for gap_ms in gaps_ms if gap_ms)
    return {
        "token_output_speed_tok_s": speeds["average"],
        "avg_ttft_ms": ttft["average"],
        "avg_tpot_ms": tpot["average"],
        "ttft_percentiles": ttft,
        "tpot_percentiles": tpot,
        "gen_tps_percentiles": speeds,
    }


def prefix_hit_rate(records: Sequence[Record]) -> float | None:
    """None unless some request reported its hits. Servers leave the count out when it is zero."""
    if all(record.cached_tokens is None for record in records):
        return None
    return _ratio(sum(one.cached_tokens or 0 for one in records), sum(one.input_tokens for one in records))


def _latency_s(record: Record) -> float:
    return record.finish_s - record.start_s


def _span_s(records: Sequence[Record]) -> float:
    return max((one.finish_s for one in records), default=0) - min((one.start_s for one in records), default=0)


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per else None
