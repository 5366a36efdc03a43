"""What the traffic cost and saved, by the providers' own counts: as metrics, a log and a summary."""

from datetime import UTC, datetime

from prometheus_client import Counter, Gauge, Histogram
from yarl import URL

from reprefix import formats
from reprefix.chat.usage import Receipt
from reprefix.logs.record import TEMPLATE_HEADER, VERSION, Log, Record
from reprefix.providers import Price, find_price, tier_of
from reprefix.proxy.exchange import Exchange
from reprefix.web.metrics import LATENCY_BUCKETS_S, new_registry

_PREFIX = "reprefix_proxy"


class Accounts:
    """No figure is labelled by tenant or model, so none tells one caller about another's prompts."""

    def __init__(self, log: Log | None) -> None:
        self.registry = new_registry()
        self.log = log
        self._requests = self._counter("requests", "Calls to a model, by HTTP status", "status")
        self._tokens = self._counter(
            "input_tokens", "Input tokens: fresh, read, written, written_long", "kind"
        )
        self._changes = self._counter("changes", "Requests with each change, wait or fallback", "change")
        self._unreported = self._counter("unreported", "Successful calls whose reply had no cache counts")
        self._unpriced = self._counter("unpriced", "Calls with usage and no known price")
        self._pings = self._counter("pings", "Keep-warm pings, by outcome", "outcome")
        self._usd = self._counter("usd", "Dollars: input, pings, and the same input uncached", "kind")
        self._saved = Gauge(
            f"{_PREFIX}_saved_usd", "Uncached cost less input and pings", registry=self.registry
        )
        self._waits = Histogram(
            f"{_PREFIX}_hold_back_seconds",
            "Waits for a leader",
            buckets=LATENCY_BUCKETS_S,
            registry=self.registry,
        )

    def book(self, exchange: Exchange, receipt: Receipt, now: float) -> None:
        self._requests.labels(exchange.status).inc()
        for change in exchange.notes:
            self._changes.labels(change).inc()
        if waited_s := exchange.notes.get("held_s"):
            self._waits.observe(waited_s)
        if (usage := receipt.usage) and usage.read is not None:
            for kind in ("fresh", "read", "written", "written_long"):
                self._tokens.labels(kind).inc(getattr(usage, kind) or 0)
            if price := price_of(exchange, receipt):
                self._spend("input", price.input_cost(usage), uncached_usd=usage.prompt * price.input)
            else:
                self._unpriced.inc()
        elif exchange.status < 300:
            self._unreported.inc()
        self._write(exchange, now)

    def book_ping(self, exchange: Exchange, outcome: str, usd: float, now: float) -> None:
        self._pings.labels(outcome).inc()
        self._spend("pings", usd, uncached_usd=0.0)
        self._write(exchange, now)

    def summary(self) -> str:
        tokens, read = self._sum("input_tokens_total"), self._sum("input_tokens_total", "read")
        lines = [_requests(self._sum("requests_total"))]
        if tokens:
            lines[0] += f"; {read / tokens:.1%} of {tokens:,.0f} input tokens were read from the cache"
        if uncached := self._sum("usd_total", "uncached"):
            pings, saved = self._sum("usd_total", "pings"), self._sum("saved_usd")
            lines.append(
                f"Input cost ${self._sum('usd_total', 'input'):,.4f} and pings ${pings:,.4f}, against "
                f"${uncached:,.4f} uncached: a net {'saving' if saved >= 0 else 'loss'} of "
                f"${abs(saved):,.4f} ({abs(saved) / uncached:.1%})"
            )
        for name, words in (("unreported", "Usage not reported"), ("unpriced", "No known price")):
            if count := self._sum(f"{name}_total"):
                lines.append(f"{words}: {_requests(count)}, left out of the dollars")
        return "\n".join(lines)

    def _spend(self, kind: str, usd: float, uncached_usd: float) -> None:
        self._usd.labels(kind).inc(usd)
        self._usd.labels("uncached").inc(uncached_usd)
        self._saved.inc(uncached_usd - usd)

    def _write(self, exchange: Exchange, now: float) -> None:
        if self.log is None:
            return
        call, reading = exchange.call, exchange.reading
        request = call.request and call.request.body
        if exchange.abridged and exchange.abridged.middle and isinstance(call.body, bytes):
            request = formats.decode(call.body)
        record = Record(
            reprefix=VERSION,
            time=datetime.fromtimestamp(exchange.started_at, UTC),
            url=exchange.url,
            request=request,
            status=exchange.status,
            response=reading and reading.document,
            sse=reading.sse if reading else None,
            beta=call.headers.get("anthropic-beta"),
            ttft_s=exchange.ttft_s,
            duration_s=now - exchange.started_at,
            tenant=call.tenant,
            template=call.headers.get(TEMPLATE_HEADER),
            proxy=exchange.notes,
        )
        self.log.write(record, exchange.secrets)

    def _counter(self, name: str, words: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", words, labels, registry=self.registry)

    def _sum(self, name: str, kind: str | None = None) -> float:
        samples = (sample for metric in self.registry.collect() for sample in metric.samples)
        named = (sample for sample in samples if sample.name == f"{_PREFIX}_{name}")
        return sum(sample.value for sample in named if kind in (None, sample.labels.get("kind")))


def _requests(count: float) -> str:
    return f"{count:,.0f} request{'s' * (count != 1)}"


def price_of(exchange: Exchange, receipt: Receipt) -> Price | None:
    request = exchange.call.request
    if request is None or exchange.rules is None:
        return None
    return find_price(
        receipt.model or request.model,
        exchange.rules,
        host=URL(exchange.url).host or "",
        at=exchange.started_at,
        prompt_tokens=receipt.usage.prompt if receipt.usage else 0,
        tier=tier_of(receipt),
    )
