"""What `/metrics` reports."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reprefix.chat.usage import Usage
from reprefix.engine.job import Stats
from reprefix.web.metrics import LATENCY_BUCKETS_S, new_registry

_COUNTERS = {
    "tokens_reused": "Prompt tokens taken from the cache",
    "tokens_computed": "Prompt tokens computed",
    "tokens_generated": "Tokens generated",
    "tokens_evicted": "Tokens evicted from the cache",
    "preemptions": "Running requests set aside for want of memory",
}
_GAUGES = {
    "pages_total": ("pages_capacity", "Pages in the cache budget"),
    "pages_used": ("pages_used", "Pages that hold tokens"),
    "pages_leased": ("pages_leased", "Pages that leases keep"),
    "running": ("requests_running", "Requests in the batch"),
    "waiting": ("requests_waiting", "Requests in the queue"),
}


class Metrics:
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self.registry = new_registry()
        self.registry.register(_EngineCollector(stats))
        self._requests = Counter(
            "reprefix_requests", "Requests answered", ["api", "status"], registry=self.registry
        )
        first_token = Histogram(
            "reprefix_time_to_first_token_seconds",
            "From a request's arrival to its first token. A hit reuses at least half of the prompt",
            ["cache"],
            buckets=LATENCY_BUCKETS_S,
            registry=self.registry,
        )
        self._hits, self._misses = first_token.labels("hit"), first_token.labels("miss")

    def count_request(self, api: str, status: int) -> None:
        self._requests.labels(api, status).inc()

    def time_first_token(self, usage: Usage, seconds: float) -> None:
        is_hit = 2 * (usage.read or 0) >= usage.prompt
        (self._hits if is_hit else self._misses).observe(seconds)


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"reprefix_{field}", meaning, getattr(stats, field))
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"reprefix_{name}", meaning, getattr(stats, field))
