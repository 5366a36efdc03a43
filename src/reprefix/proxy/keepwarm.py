"""Sends the pings that placement schedules. This is the one place that holds prompts and keys."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

import aiohttp

from reprefix import formats
from reprefix.chat.usage import Receipt
from reprefix.errors import UnsupportedError
from reprefix.placement.budget import Budget
from reprefix.placement.pings import Schedule, Watch, only_read, worst_cost
from reprefix.providers import Cache, Price
from reprefix.proxy.accounts import Accounts, price_of
from reprefix.proxy.exchange import Exchange
from reprefix.proxy.upstream import Upstream

_TICK_S = 0.25
_TIMEOUT_S = 25.0
_OF_ONE_REQUEST = ("idempotency-key", "x-client-request-id", "x-request-id")


class KeepWarm:
    def __init__(
        self, upstream: Upstream, cache: Cache, budget: Budget, accounts: Accounts, clock: Callable[[], float]
    ) -> None:
        self.schedule: Schedule[Exchange] = Schedule(cache)
        self._upstream, self._budget, self._accounts, self._clock = upstream, budget, accounts, clock

    async def run(self) -> None:
        async with asyncio.TaskGroup() as pings:
            while True:
                await asyncio.sleep(_TICK_S)
                pings.create_task(self.ping_due())

    async def ping_due(self) -> None:
        await asyncio.gather(*map(self._ping, list(self.schedule.due(self._clock()))))

    async def _ping(self, watch: Watch[Exchange]) -> None:
        try:
            exchange = self._exchange_for(watch)
            if price := price_of(exchange, Receipt()):  # with no price, no budget could hold
                await self._ping_within_budget(watch, exchange, price)
        except UnsupportedError:
            return
        except Exception as error:
            logging.getLogger(__name__).error("a ping failed in our own code: %s", type(error).__name__)

    def _exchange_for(self, watch: Watch[Exchange]) -> Exchange:
        ping, origin = watch.ping(), watch.payload
        headers = origin.call.headers.copy()
        for name in _OF_ONE_REQUEST:
            headers.popall(name, None)
        call = replace(origin.call, headers=headers, body=formats.encode(ping.body), request=ping)
        return Exchange(
            call,
            self._clock(),
            origin.url,
            origin.secrets,
            is_metered=True,
            rules=origin.rules,
            notes={"ping": True},
        )

    async def _ping_within_budget(self, watch: Watch[Exchange], exchange: Exchange, price: Price) -> None:
        reserved, started_at = worst_cost(watch, price), exchange.started_at
        if not await self._budget.reserve(reserved, started_at):
            return
        receipt = await self._send(exchange)
        if usage := receipt.usage:
            spent = (price_of(exchange, receipt) or price).cost(usage)
            outcome = "read" if only_read(usage) else "missed"
        else:
            # Only a refusal is surely free.
            spent, outcome = (0.0, "refused") if 400 <= exchange.status < 500 else (reserved, "failed")
        if outcome == "read":
            self.schedule.renewed(watch, started_at)
        await self._budget.settle(reserved, spent, started_at)
        self._accounts.book_ping(exchange, outcome, spent, self._clock())

    async def _send(self, exchange: Exchange) -> Receipt:
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._upstream.open(exchange.call) as reply:
                exchange.begin(reply, keep=True)
                assert exchange.reading
                exchange.reading.feed(await reply.read())
                exchange.status = reply.status
                return exchange.reading.receipt
        except (aiohttp.ClientError, TimeoutError):
            exchange.status = 502
            return Receipt()
