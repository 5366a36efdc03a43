"""What `/metrics` reports."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reprefix.chat.usage import Usage
from reprefix.engine.job import Stats
from reprefix.web.metrics import LATENCY_BUCKETS_S, new_registry

_COUNTERS = {
    "tokens_from_disk": "Prompt tokens read back from the cache folder",
    "tokens_computed": "Tokens run through the model, of prompts and replies",
    "tokens_generated": "Tokens generated",
    "tokens_evicted": "Tokens evicted from the cache",
    "image_tiles_encoded": "Tiles run through the vision encoder",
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
        self._prompted = Counter("reprefix_tokens_prompted", "Tokens in prompts", registry=self.registry)
        self._reused = Counter(
            "reprefix_tokens_reused", "Tokens in prompts that came from the cache", registry=self.registry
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

    def count_prompt(self, usage: Usage, ttft_s: float) -> None:
        self._prompted.inc(usage.prompt)
        self._reused.inc(usage.read or 0)
        is_hit = 2 * (usage.read or 0) >= usage.prompt
        (self._hits if is_hit else self._misses).observe(ttft_s)


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"reprefix_{field}", meaning, getattr(stats, field))
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"reprefix_{name}", meaning, getattr(stats, field))
