"""What several proxies share through Redis. No request waits for it, and each proxy carries on without it.

Each proxy keeps all its state in memory. It appends what it learns to one stream, as digests and numbers, and
applies what the others append. A new proxy catches up by reading the stream from its start.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from reprefix.errors import InvalidInputError
from reprefix.placement.budget import DailyBudget

MAX_EVENTS = 20_000
RETRY_S = 1.0
_TIMEOUT_S = 3.0
_STREAM, _SPEND = "reprefix:1:events", "reprefix:1:spend"  # the number is the format's version
_HOUR_S = 3600
_AWAY = (RedisError, OSError)

_logger = logging.getLogger(__name__)


def connect(url: str) -> Redis:
    """No connection is made until one is needed."""
    try:
        client: Redis = Redis.from_url(
            url.strip(),
            protocol=2,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # refuses an unknown option in the query
    except (ValueError, TypeError):
        raise InvalidInputError("--state takes a URL such as redis://host:6379/0") from None
    return client


class Feed:
    """Carries messages between proxies, each under a topic. While Redis is away, the newest ones wait."""

    def __init__(self, redis: Redis) -> None:
        self.is_connected: bool | None = None
        self._redis = redis
        self._sender = secrets.token_bytes(8)
        self._handlers: dict[bytes, Callable[[bytes], None]] = {}
        self._unsent: deque[dict[Any, Any]] = deque(maxlen=MAX_EVENTS // 4)
        self._has_unsent = asyncio.Event()
        self._read_to = b"0"

    def subscribe(self, topic: str, handler: Callable[[bytes], None]) -> None:
        self._handlers[topic.encode()] = handler

    def publish(self, topic: str, message: bytes) -> None:
        self._unsent.append({"from": self._sender, "topic": topic, "message": message})
        self._has_unsent.set()

    async def run(self) -> None:
        await asyncio.gather(self._forever(self._read), self._forever(self._write))

    async def _forever(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except _AWAY as error:
                if self.is_connected is not False:
                    _logger.warning("Redis is away (%s); this proxy carries on alone", type(error).__name__)
                self.is_connected = False
                await asyncio.sleep(RETRY_S)

    async def _read(self) -> None:
        streams: Any = await self._redis.xread({_STREAM: self._read_to}, count=100, block=1000)
        if self.is_connected is False:
            _logger.warning("Redis is back")
        self.is_connected = True
        for _, entries in streams:
            for self._read_to, fields in entries:
                if fields.get(b"from") != self._sender:
                    self._apply(fields)

    def _apply(self, fields: dict[bytes, bytes]) -> None:
        try:
            if handler := self._handlers.get(fields[b"topic"]):
                handler(fields[b"message"])
        except Exception as error:  # whatever another program wrote there, this one goes on
            _logger.error("passed over a shared event that cannot be applied: %s", type(error).__name__)

    async def _write(self) -> None:
        await self._has_unsent.wait()
        batch = [self._unsent.popleft() for _ in range(min(100, len(self._unsent)))]
        if not self._unsent:
            self._has_unsent.clear()
        try:
            async with self._redis.pipeline(transaction=False) as pipeline:
                for fields in batch:
                    pipeline.xadd(_STREAM, fields, maxlen=MAX_EVENTS)
                pipeline.expire(_STREAM, 24 * _HOUR_S)
                await pipeline.execute()
        except _AWAY:
            self._unsent.extendleft(reversed(batch))
            self._has_unsent.set()
            raise


class SharedBudget(DailyBudget):
    """One budget for all proxies. Without Redis, each goes on from what it last saw of the others.

    A proxy writes only its own totals, whole, so a repeated write counts once and an emptied Redis refills.
    """

    def __init__(self, usd_per_day: float, redis: Redis) -> None:
        super().__init__(usd_per_day)
        self._redis = redis
        self._sender = secrets.token_hex(8).encode()
        self._others: dict[bytes, float] = {}  # by "hour:proxy", as in Redis
        self._lock = asyncio.Lock()
        self._retry_at = 0.0

    async def reserve(self, usd: float, now: float) -> bool:
        if not await super().reserve(usd, now):
            return False
        # Adding before looking keeps two proxies from both taking the last of it.
        await self._exchange(now)
        if not (fits := sum(self._hours.values()) + sum(self._others.values()) <= self._limit):
            await self.settle(usd, 0.0, now)
        return fits

    async def settle(self, reserved_usd: float, spent_usd: float, reserved_at: float) -> None:
        await super().settle(reserved_usd, spent_usd, reserved_at)
        await self._exchange(reserved_at)

    async def _exchange(self, now: float) -> None:
        def is_past(field: bytes) -> bool:
            return int(field.partition(b":")[0]) < now // _HOUR_S - 24

        async with self._lock:
            try:
                if time.monotonic() >= self._retry_at:
                    totals = await self._swap_totals()
                    self._others |= {
                        key: float(usd) for key, usd in totals.items() if self._sender not in key
                    }
                    if past := list(filter(is_past, totals)):
                        await self._redis.hdel(_SPEND, *past)
            except _AWAY:
                self._retry_at = time.monotonic() + RETRY_S  # so that pings do not queue behind timeouts
            self._others = {key: usd for key, usd in self._others.items() if not is_past(key)}

    async def _swap_totals(self) -> dict[bytes, bytes]:
        own: dict[Any, float] = {b"%d:%b" % (hour, self._sender): usd for hour, usd in self._hours.items()}
        async with self._redis.pipeline() as pipeline:
            pipeline.hset(_SPEND, mapping=own)
            pipeline.expire(_SPEND, 26 * _HOUR_S)
            pipeline.hgetall(_SPEND)
            return dict((await pipeline.execute())[-1])
