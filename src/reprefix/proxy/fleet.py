"""Several replicas as one upstream: each call goes where it is warm, and moves only before its first byte."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import aiohttp
from multidict import CIMultiDict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from reprefix.dispatch.health import STRIKES, Health
from reprefix.errors import InvalidInputError
from reprefix.providers import Rules
from reprefix.providers.recent import Recent
from reprefix.proxy.fleet_calls import Errand, salted
from reprefix.proxy.fleet_replies import Opening, read_opening
from reprefix.proxy.fleet_state import Knowledge
from reprefix.proxy.relay import UPSTREAM_ERRORS
from reprefix.proxy.upstream import Call, Origin, parse_base_url

PROBE_EVERY_S, PROBE_TIMEOUT_S = 1.0, 5.0
MAX_LOSSES = 3  # replicas that may fail while they hold one request, in case it is what kills them

_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_TURNED_AWAY = (429, 503, 529)  # neither computed nor billed
_LOST_BEHIND = (502, 504)  # by a gateway that stands for the replica
_UNKNOWN_ID = (400, 403, 404)
_PROBE = Call("GET", "/health", CIMultiDict(), b"", tenant="")


@dataclass(slots=True)
class _Replica:
    origin: Origin
    root: Origin  # without /v1, where /health is
    requests: int = 0
    open_requests: int = 0
    waits: set[asyncio.Timeout] = field(default_factory=set)  # of the calls that may leave it

    @contextmanager
    def serving(self) -> Iterator[None]:
        self.requests += 1
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1


class Fleet:
    """An `Upstream`. Run `watch` beside it."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        rules_for: Callable[[str], Rules | None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        names = [str(parse_base_url(url)).rstrip("/") for url in urls]
        if len({name.removesuffix("/v1") for name in names}) < len(names):
            raise InvalidInputError("the same --upstream is given twice")
        self._replicas = {
            name: _Replica(Origin(session, name), Origin(session, name.removesuffix("/v1"))) for name in names
        }
        self._rules_for, self._clock = rules_for, clock
        self._unsalted: Recent[bool] = Recent(10_000)  # by replica and tenant: no tenant speaks for another
        self.health = Health(names)
        self.knowledge = Knowledge(names)

    def collect(self) -> Iterator[Metric]:
        """For a Prometheus registry."""
        prefix, label = "reprefix_proxy_replica", ["replica"]
        admitted = GaugeMetricFamily(f"{prefix}_admitted", "1 unless the replica is ejected", labels=label)
        load = GaugeMetricFamily(f"{prefix}_open_requests", "Calls in progress", labels=label)
        sent = CounterMetricFamily(f"{prefix}_requests", "Calls sent, with those that moved on", labels=label)
        for name, replica in self._replicas.items():
            admitted.add_metric([name], name in self.health.admitted)
            load.add_metric([name], replica.open_requests)
            sent.add_metric([name], replica.requests)
        yield from (admitted, load, sent)

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[aiohttp.ClientResponse]:
        errand = Errand.of(call, self._rules_for(call.request.model if call.request else ""))
        owner = self._owner(errand)
        untried, losses = [owner] if owner else list(self._replicas), 0
        while True:
            name = self._choose(errand, untried)
            untried.remove(name)
            async with AsyncExitStack() as attempt:
                repeatable = bool(untried) and errand.is_repeatable and losses + 1 < MAX_LOSSES
                try:
                    opening = await self._begin(attempt, name, errand, repeatable)
                except UPSTREAM_ERRORS as error:
                    self.health.eject(name)
                    if not (untried if isinstance(error, _NEVER_SENT) else repeatable):
                        raise
                    losses += not isinstance(error, _NEVER_SENT)
                    continue
                status = opening.reply.status
                self.health.answered(name, well=status < 500)
                declined = status in _TURNED_AWAY or (errand.state is not None and status in _UNKNOWN_ID)
                if (declined and untried and errand.is_buffered) or (status in _LOST_BEHIND and repeatable):
                    losses += not declined
                    continue
                if status < 300:
                    self.knowledge.own(name, errand.states_held(opening.created_id))
                yield opening.reply
                return

    async def watch(self) -> None:
        await asyncio.gather(*map(self._watch, self._replicas))

    def _owner(self, errand: Errand) -> str | None:
        """The one replica that can serve a call. For an id of unknown owner, each is asked in turn."""
        if errand.state:
            return self.knowledge.owner_of(errand.state)
        return self.knowledge.router.warmest(errand.trail, self._clock()) if errand.is_ping else None

    def _choose(self, errand: Errand, untried: list[str]) -> str:
        """Ejected replicas are the last resort."""
        admitted = self.health.admitted
        names = [name for name in untried if name in admitted] or untried
        if not errand.may_go_anywhere:
            return names[0]
        loads = {name: self._replicas[name].open_requests for name in names}
        return self.knowledge.route(errand.trail, loads, self._clock(), errand.lifetime_s)

    async def _begin(self, attempt: AsyncExitStack, name: str, errand: Errand, may_leave: bool) -> Opening:
        replica = self._replicas[name]
        attempt.enter_context(replica.serving())
        async with asyncio.timeout(None) as wait:
            if may_leave:
                replica.waits.add(wait)
            try:
                return await self._send(attempt, name, errand)
            finally:
                replica.waits.discard(wait)

    async def _send(self, attempt: AsyncExitStack, name: str, errand: Errand) -> Opening:
        async def send(call: Call) -> Opening:
            reply = await attempt.enter_async_context(self._replicas[name].origin.open(call))
            return await read_opening(reply, errand.creates_state)

        pair = (name, errand.call.tenant)
        if not errand.takes_salt or self._unsalted.get(pair):
            return await send(errand.call)
        opening = await send(salted(errand.call))
        if opening.refuses("cache_salt"):
            opening = await send(errand.call)
            self._unsalted.store([pair], opening.reply.ok)
        return opening

    async def _watch(self, name: str) -> None:
        replica, silences, was_admitted = self._replicas[name], 0, True
        while True:
            await asyncio.sleep(PROBE_EVERY_S)
            try:
                async with asyncio.timeout(PROBE_TIMEOUT_S), replica.root.open(_PROBE) as reply:
                    await reply.read()
                # A hosted deployment has no /health, but its 404 or 401 shows that it is there.
                is_well, silences = reply.status < 500, 0
            except UPSTREAM_ERRORS:
                is_well, silences = False, silences + 1
            if self.health.probed(name, well=is_well):
                self.knowledge.router.readmit(name, self.health.admitted, self._clock())
            if (is_admitted := name in self.health.admitted) != was_admitted:
                logging.getLogger(__name__).warning("%s is %s", name, "back" if is_admitted else "ejected")
            was_admitted = is_admitted
            # A replica that hangs, or whose machine vanished, never closes its connections.
            while silences >= STRIKES and not is_admitted and replica.waits:
                replica.waits.pop().reschedule(0)
