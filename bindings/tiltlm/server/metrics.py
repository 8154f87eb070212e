"""The Prometheus metrics that `/metrics` reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tiltlm_engine.outputs import Stats

LATENCY_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
GAUGES = {
    "waiting": ("queued_samples", "Samples that wait for a place in the batch."),
    "running": ("running_samples", "Rows in the batch."),
    "cache_bytes_used": ("cache_used_bytes", "The KV cache in use."),
    "cache_bytes_total": ("cache_capacity_bytes", "The KV cache's budget."),
    "bias_rows": ("bias_rows", "Rows of the bias table that running requests use."),
}
COUNTERS = {
    "generated_tokens": "Tokens drawn.",
    "preemptions": "Times that a sample gave up its cache to another.",
    "drafted_tokens": "Speculative tokens that were put through the model.",
    "accepted_tokens": "Speculative tokens that were then drawn.",
}


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        self.registry = CollectorRegistry()  # not the global one, which belongs to any application that mounts ours
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter("tiltlm_requests", "Requests, by how they ended.", ["outcome"], registry=self.registry)
        # Counted here, not by the engine, whose counts would show any client the prefix cache hits of anonymous ones.
        self.prompt_tokens = Counter("tiltlm_prompt_tokens", "Prompt tokens, cached or not.", registry=self.registry)
        self.cached_tokens = Counter("tiltlm_cached_tokens", "Cache hits of named tenants.", registry=self.registry)
        self.first_token = self._histogram("first_token", "From a request's arrival to its first token.")
        self.between_tokens = self._histogram("between_tokens", "The mean time between a finished request's tokens.")
        self.duration = self._histogram("request", "From a finished request's arrival to its last token.")

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field, (name, description) in GAUGES.items():
            yield GaugeMetricFamily(f"tiltlm_{name}", description, getattr(stats, field))
        for field, description in COUNTERS.items():
            yield CounterMetricFamily(f"tiltlm_{field}", description, getattr(stats, field))

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"tiltlm_{name}_seconds", description, buckets=LATENCY_BUCKETS, registry=self.registry)
