"""What a log would have cost through the proxy: the proxy's own policy, run on the log's clock."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, pairwise
from math import inf

from reprefix.audit.report import Scenario
from reprefix.chat.request import Request
from reprefix.chat.usage import Usage
from reprefix.dispatch.holdback import DEFAULT_WAIT_S
from reprefix.errors import InvalidInputError
from reprefix.placement.pings import Schedule, Watch, only_read
from reprefix.placement.placer import Placement, Placer, in_explicit_mode
from reprefix.placement.repair import Repairer
from reprefix.providers import Cache, Chain, Price, Rules
from reprefix.providers.cache import READABLE_AFTER_S


@dataclass(frozen=True, slots=True)
class _Call:
    rules: Rules
    scope: Hashable
    start: float
    ttft_s: float
    price: Price | None
    prompt_tokens: int | None
    logged: Usage  # or, where the log has no counts, as modelled
    modelled: Usage  # the call as it was made, by our model of the cache

    def billed(self, chain: Chain) -> Chain:
        """The policy sees estimates, as in the proxy. The bill follows the logged totals."""
        return Chain(chain.outline, self.rules, chain.root, self.prompt_tokens)


def _repaired_chain(request: Request, call: _Call) -> Chain:
    """A split adds blocks and no tokens, so a message's framing counts in its first block alone."""
    chain = Chain.of(request, call.rules, call.scope)
    for at, (before, segment) in enumerate(pairwise(request.segments), 1):
        if segment.kind == "text" and segment.location[:-1] == before.location[:-1]:
            chain.outline.segments.sizes[at] = len((segment.text or "").encode())
    return chain


class _Bill:
    def __init__(self) -> None:
        self.usd: float | None = None
        self.tokens = 0.0

    def add(self, call: _Call, usage: Usage, sign: int = 1) -> None:
        self.add_at(call.rules, call.price, usage, sign)

    def add_at(self, rules: Rules, price: Price | None, usage: Usage, sign: int = 1) -> None:
        self.tokens += sign * Price.from_rules(rules).input_cost(usage)
        if price:
            self.usd = (self.usd or 0.0) + sign * price.input_cost(usage)


class Forecast:
    """Takes calls in order of start."""

    def __init__(self) -> None:
        self._cache = Cache()
        self._logged = _Bill()
        self._runs = {
            ("default", ""): _Run(repair=False, keep_warm=False),
            ("with repairs", "--repair"): _Run(repair=True, keep_warm=False),
            ("with pings", "--keep-warm"): _Run(repair=False, keep_warm=True),
            ("with both", "--repair --keep-warm"): _Run(repair=True, keep_warm=True),
        }

    def add(
        self,
        request: Request,
        rules: Rules,
        *,
        start: float,
        ttft_s: float | None,
        scope: Hashable,
        usage: Usage | None,
        price: Price | None,
    ) -> None:
        ttft_s = READABLE_AFTER_S if ttft_s is None else ttft_s
        prompt_tokens = usage.prompt if usage else None
        chain = Chain.of(request, rules, scope)
        billed = Chain(chain.outline, rules, chain.root, prompt_tokens)
        if usage and usage.read and chain.markers and self._cache.longest(billed, start) < 0:
            self._assume_warm(billed, usage.read, start)
        modelled = self._cache.send(billed, start, readable_after_s=ttft_s).usage
        logged = usage if usage and usage.read is not None else modelled
        call = _Call(rules, scope, start, ttft_s, price, prompt_tokens, logged, modelled)
        self._logged.add(call, logged)
        for run in self._runs.values():
            run.add(request, chain, call)

    def add_ping(self, rules: Rules, usage: Usage | None, price: Price | None) -> None:
        """A ping that our own proxy logged. It was paid for, but each scenario decides its own pings."""
        if usage:
            self._logged.add_at(rules, price, usage)

    def result(self) -> list[Scenario]:
        """Pings are counted up to the log's last call, and as if the budget allowed them all."""
        bills = {("as logged", ""): self._logged} | {key: run.finish() for key, run in self._runs.items()}
        return [
            Scenario(name=name, options=options, input_usd=bill.usd, input_tokens=bill.tokens)
            for (name, options), bill in bills.items()
        ]

    def _assume_warm(self, chain: Chain, read: int, start: float) -> None:
        """The call read an entry from before the log began, which the proxy would have found too."""
        position = min(chain.markers, key=lambda at: abs(chain.tokens[at] - read))
        markers = {position: chain.markers[position]}
        for cache in (self._cache, *(run.provider for run in self._runs.values())):
            cache.send(in_explicit_mode(chain), start, markers, readable_after_s=0)


class _Run:
    """One proxy in front of one modelled provider. Events stand in for the proxy's waits."""

    def __init__(self, repair: bool, keep_warm: bool) -> None:
        self._placer, self.provider, self._bill = Placer(), Cache(), _Bill()
        self._repairer = Repairer() if repair else None
        self._schedule: Schedule[_Call] | None = Schedule(self._placer.cache) if keep_warm else None
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._readable_at: dict[int, float] = {}  # each prefix that a leader is writing

    def add(self, request: Request, chain: Chain, call: _Call) -> None:
        self._advance(call.start)
        if self._repairer:
            request, repairs = self._repairer.repair(request, call.rules, call.scope)
            chain = _repaired_chain(request, call) if repairs else chain
        self._send(request, chain, call, call.start)

    def finish(self) -> _Bill:
        self._schedule = None
        self._advance(inf)
        return self._bill

    def _advance(self, now: float) -> None:
        while True:
            event_at = self._events[0][0] if self._events else inf
            ping_at = inf if self._schedule is None else self._schedule.next_due
            if min(event_at, ping_at) > now or event_at == ping_at == inf:
                return
            if self._schedule is not None and ping_at < event_at:
                for watch in list(self._schedule.due(ping_at)):
                    self._ping(self._schedule, watch, ping_at)
            else:
                heappop(self._events)[2]()

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heappush(self._events, (time, next(self._order), event))

    def _send(self, request: Request, chain: Chain, call: _Call, now: float) -> None:
        readable_at = next(filter(None, map(self._readable_at.get, reversed(chain.finest[0]))), now)
        if (resume_at := min(readable_at, call.start + DEFAULT_WAIT_S)) > now:
            return self._at(resume_at, lambda: self._send(request, chain, call, resume_at))
        placement = self._placer.place(request, chain, str(call.scope), now)
        claimed = [name for name in self._placer.cold_writes(placement, now) if name not in self._readable_at]
        self._readable_at.update(dict.fromkeys(claimed, now + call.ttft_s))
        self._charge(call, placement, now)

        def begin() -> None:
            self._placer.confirm(placement, now)
            if self._schedule is not None:
                self._schedule.watch(request, placement, call, now)
            for name in claimed:
                del self._readable_at[name]

        return self._at(now + call.ttft_s, begin)

    def _charge(self, call: _Call, placement: Placement, now: float) -> None:
        usage = self.provider.send(call.billed(placement.chain), now, placement.markers, call.ttft_s).usage
        if placement.stakes:
            self._bill.add(call, usage)
            return
        # Where we place no marker the log knows better than our model, so count only the hits that we add.
        self._bill.add(call, call.logged)
        if (usage.read or 0) > max(call.modelled.read or 0, call.logged.read or 0):
            self._bill.add(call, usage)
            self._bill.add(call, max(call.modelled, call.logged, key=lambda each: each.read or 0), sign=-1)

    def _ping(self, schedule: Schedule[_Call], watch: Watch[_Call], now: float) -> None:
        call = watch.payload
        try:
            tail = Chain.of(watch.ping(), call.rules).total - watch.chain.tokens[watch.position]
        except InvalidInputError:
            return
        usage = self.provider.send(in_explicit_mode(call.billed(watch.chain)), now, watch.markers, 0).usage
        self._bill.add(call, Usage(fresh=max(0, tail), read=usage.read, written=usage.all_written))
        if only_read(usage):
            schedule.renewed(watch, now)
