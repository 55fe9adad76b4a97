"""What `/metrics` reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from autodeploy.runtime.engine import Stats

_PREFIX = "autodeploy"
_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch."),
    "waiting": ("sequences_waiting", "Sequences that wait for a place in the batch."),
    "pages_in_use": ("cache_pages_in_use", "Pages that running sequences hold."),
    "num_pages": ("cache_pages", "Pages in the cache."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted.",
    "prefix_hit_tokens": "Prompt tokens that were found in the cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "steps": "Steps of the engine.",
    "drafts": "Runs of tokens drafted for a sequence.",
    "drafted_tokens": "Tokens in those drafts.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}


class Metrics:
    def __init__(self, stats: Callable[[], Stats]) -> None:
        registry = self.registry = CollectorRegistry()
        registry.register(_EngineCollector(stats))
        ProcessCollector(registry=registry)

        def timing(name: str, description: str) -> Histogram:
            return Histogram(f"{_PREFIX}_{name}_seconds", description, buckets=_SECONDS, registry=registry)

        self.responses = Counter(f"{_PREFIX}_http_responses", "Responses.", ["route", "status"], registry=registry)
        self.finished = Counter(f"{_PREFIX}_sequences_finished", "Sequences that ended.", ["reason"], registry=registry)
        self.admitted = Gauge(f"{_PREFIX}_sequences_admitted", "Sequences not yet replied to.", registry=registry)
        self.audio_clients = Gauge(f"{_PREFIX}_audio_clients", "Uploads and live streams.", registry=registry)
        self.audio = Counter(f"{_PREFIX}_audio_seconds", "Audio transcribed.", registry=registry)
        self.first_token = timing("time_to_first_token", "From a streamed request to its first token.")
        self.output_token = timing("time_per_output_token", "A streamed request's mean time between tokens.")
        self.request = timing("request", "From a request to its last token.")


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(f"{_PREFIX}_{name}", description, stats[field])
        for field, description in _COUNTERS.items():
            yield CounterMetricFamily(f"{_PREFIX}_{field}", description, stats[field])
        yield GaugeMetricFamily(f"{_PREFIX}_step_seconds", "The mean time of recent steps.", stats.step_ms / 1000)
        yield GaugeMetricFamily(f"{_PREFIX}_step_host_seconds", "The host's part of it.", stats.host_ms / 1000)
