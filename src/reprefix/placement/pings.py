"""Which entries to keep warm, and for how long. `Payload` is whatever the sender needs to ping one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import Generic, TypeVar

from reprefix import formats
from reprefix.chat.request import Request
from reprefix.chat.usage import Usage
from reprefix.errors import UnsupportedError
from reprefix.formats.segments import TTLS
from reprefix.placement.habits import PAUSE_EDGES
from reprefix.placement.markers import longest_lasting
from reprefix.placement.placer import Placement, in_explicit_mode
from reprefix.placement.prewarm import MAX_OUTPUT_TOKENS, cut_after, silenced, with_markers
from reprefix.placement.reuse import Stake
from reprefix.providers import Cache, Chain, Markers, Price

Payload = TypeVar("Payload")

MAX_WATCHES = 2_000
MAX_WATCHED_TOKENS = 25_000_000  # about 100 MB of prompts
_LEAD = 0.1  # a ping leaves this share of the default lifetime before the entry expires
_UNDERCOUNT = 1.5  # a reservation allows for token counts this far above our estimate


@dataclass(frozen=True, slots=True)
class Watch(Generic[Payload]):
    request: Request
    chain: Chain
    position: int
    until: float  # past this time, a return is too unlikely to pay for another ping
    payload: Payload

    @property
    def name(self) -> int:
        return self.chain.names[self.position]

    @property
    def markers(self) -> Markers:
        return {self.position: self.chain.rules.default.seconds}

    def ping(self) -> Request:
        """A request that reads this entry and does nothing else. Raises UnsupportedError if there is none."""
        rules, api = self.chain.rules, formats.FORMATS[self.request.format]
        if api.name == "converse" or api.marker_style is None:
            raise UnsupportedError("this API has no pings")
        request = api.parse(cut_after(self.request, self.position))
        # Dropping the only image, say, would change the prefix.
        if (
            Chain.of(request, rules).names[self.position]
            != Chain.of(self.request, rules).names[self.position]
        ):
            request = self.request
        marked = api.parse(with_markers(request, {self.position: min(TTLS[api.marker_style].values())}))
        return api.parse(silenced(marked, rules))


class Schedule(Generic[Payload]):
    """Invariant: `_tokens` is the size of the watched prompts, and no ping is due before `next_due`."""

    def __init__(self, cache: Cache) -> None:
        self.next_due = inf
        self._cache = cache
        self._watches: dict[int, Watch[Payload]] = {}
        self._tokens = 0

    def __len__(self) -> int:
        return len(self._watches)

    def watch(self, request: Request, placement: Placement, payload: Payload, now: float) -> None:
        """Take over from the watches that this request has ended. Call it once the placement is confirmed."""
        if not placement.stakes:
            return
        chain = placement.chain
        for name in self._watches.keys() & chain.names:
            self.drop(name)
        # A returning request finds the long-lived entry anyway, so pings save only what lies past it.
        lasting = longest_lasting(chain, self._cache, now)
        options = []
        for stake in placement.stakes:
            at, entry = stake.position, self._cache.entry(chain.names[stake.position])
            if at >= lasting and entry and entry.expires_at >= now and chain.outline.markable[at]:
                safe = chain.tokens[lasting] if 0 <= lasting < at else 0
                options.append((*_best_bridge(stake, chain, safe, entry.ttl_s), at))
        saving, pause_s, position = max(options, default=(0, 0, 0))
        if saving > 0:
            self._add(Watch(request, chain, position, now + pause_s, payload))

    def due(self, now: float) -> Iterator[Watch[Payload]]:
        """The pings to send. Each watch ends here, unless it is `renewed` after its ping has read."""
        if now < self.next_due:
            return
        self.next_due = inf
        for watch in list(self._watches.values()):
            entry = self._cache.entry(watch.name)
            if entry is None or not now < entry.expires_at < watch.until:
                self.drop(watch.name)
            elif now >= self._due_at(watch):
                self.drop(watch.name)
                yield watch
            else:
                self.next_due = min(self.next_due, self._due_at(watch))

    def renewed(self, watch: Watch[Payload], pinged_at: float) -> None:
        self._cache.send(in_explicit_mode(watch.chain), pinged_at, watch.markers, readable_after_s=0)
        if watch.name not in self._watches:
            self._add(watch)

    def drop(self, name: int) -> None:
        if watch := self._watches.pop(name, None):
            self._tokens -= watch.chain.total

    def _add(self, watch: Watch[Payload]) -> None:
        self._watches[watch.name] = watch
        self._tokens += watch.chain.total
        self.next_due = min(self.next_due, self._due_at(watch))
        while len(self._watches) > MAX_WATCHES or self._tokens > MAX_WATCHED_TOKENS:
            self.drop(next(iter(self._watches)))

    def _due_at(self, watch: Watch[Payload]) -> float:
        """This follows the entry, so any request or client's ping that renews it puts ours off."""
        entry = self._cache.entry(watch.name)
        return entry.expires_at - _LEAD * watch.chain.rules.default.seconds if entry else -inf


def worst_cost(watch: Watch[Payload], price: Price) -> float:
    """What a ping can cost if the entry is gone and it writes."""
    return _UNDERCOUNT * watch.chain.total * price.write + MAX_OUTPUT_TOKENS * price.output


def only_read(usage: Usage) -> bool:
    return bool(usage.read) and not usage.all_written


def _best_bridge(stake: Stake, chain: Chain, safe: int, ttl_s: float) -> tuple[float, float]:
    """By the pauses seen: the most that pings are expected to save, and the pause that they then bridge."""
    rules, tokens = chain.rules, chain.tokens[stake.position]
    unit_s = rules.default.seconds
    saving = (tokens - safe) * (rules.default.write - rules.read)
    cost_per_unit = tokens * rules.read * unit_s / (ttl_s - _LEAD * unit_s)
    # One imagined pause stands in for missing evidence: it ends for good half the time, and else soon.
    imagined = [stake.proven / 2 ** (index + 2) for index in range(len(PAUSE_EDGES) - 1)]
    waiting = stake.odds.seen - stake.odds.returned[0] + stake.proven
    best, best_s, total = 0.0, 0.0, 0.0
    for (start, end), seen, prior in zip(
        pairwise(PAUSE_EDGES), stake.odds.returned[1:], imagined, strict=True
    ):
        if end * unit_s > ttl_s:
            total += (seen + prior) * saving - waiting * (end - start) * cost_per_unit
            if total > best:
                best, best_s = total, end * unit_s
        waiting -= seen + prior
    return best / (stake.odds.seen - stake.odds.returned[0] + 1), best_s
