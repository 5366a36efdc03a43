"""What the audit keeps of each logged call: counts and digests, never the body."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from sys import intern

from msgspec import Struct

from reprefix.chat.usage import Usage, Verdict
from reprefix.diagnosis.observation import Observation, sketches
from reprefix.logs.entry import Entry, Origin
from reprefix.providers import Rulebook, Rules, tier_of
from reprefix.providers.outline import outline

_rulebook = cache(Rulebook)  # one for each worker process


class Call(Struct, frozen=True, kw_only=True, gc=False):
    origin: Origin
    model: str
    host: str
    start: float | None
    ttft_s: float | None
    usage: Usage | None
    tier: str
    observation: Observation | None  # None where the log does not show the whole prompt
    label: str  # the template, where the log names it
    producer: str
    chain: str
    compacted: bool
    is_ping: bool
    verdict: Verdict | None
    operation: str
    cache_name: str
    cache_ttl_s: float | None


@dataclass(frozen=True)
class Options:
    rules_file: Path | None = None
    provider: str | None = None  # whose rules apply, whatever the models are called
    tokenizer: Path | None = None  # the folder of a self-hosted model
    forecast: bool = False
    rows: bool = True  # list each request in the report

    def rules(self, model: str, host: str) -> Rules:
        """A model that no provider claims is taken to be self-hosted."""
        book = _rulebook(self.rules_file)
        if self.provider:
            return book.named(self.provider, model)
        return book.find(model, host.partition("/")[0]) or book.named("self-hosted", model)

    def condense(self, entry: Entry) -> Call:
        receipt = entry.receipt
        return Call(
            origin=entry.origin,
            model=intern(entry.model),
            host=intern(entry.host),
            start=entry.start,
            ttft_s=entry.ttft_s,
            usage=receipt.usage,
            tier=tier_of(receipt, entry.batch),
            observation=self._observe(entry),
            label=entry.template,
            producer=entry.producer,
            chain=intern(entry.chain),
            compacted=entry.compacted,
            is_ping=entry.is_ping,
            verdict=receipt.verdict,
            operation=entry.operation,
            cache_name=entry.cache_name,
            cache_ttl_s=entry.cache_ttl_s,
        )

    def _observe(self, entry: Entry) -> Observation | None:
        request = entry.request
        if request is None or not request.segments or entry.operation != "generate":
            return None
        rules = self.rules(entry.model, entry.host)
        shape = outline(request, rules)
        if shape.stored_state:
            return None
        if self.tokenizer and rules.provider == "self-hosted":
            from reprefix.audit.tokens import tokenized  # needs the [tokenizer] extra

            shape = tokenized(shape, request, rules, self.tokenizer)
        return Observation(
            outline=shape,
            sketches=sketches(request, shape),
            model=intern(entry.model),
            tenant=intern(entry.tenant),
            host=intern(entry.host),
            start=entry.start,
            ttft_s=entry.ttft_s,
            usage=entry.usage,
            markers_kept=not entry.markers_lost,
            text_kept=entry.fidelity != "truncated",
        )
