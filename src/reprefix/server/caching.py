"""The endpoints of Gemini's `cachedContents`."""

import asyncio

from msgspec.structs import replace

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.formats import encode
from reprefix.formats.serving.caches import NewCache, describe, read_cache, read_expiry
from reprefix.server.exchange import Exchange
from reprefix.server.named import PREFIX, NamedCache
from reprefix.server.relay import Relay
from reprefix.server.runs import Run
from reprefix.server.service import Service

DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000


class Caching:
    def __init__(self, service: Service, relay: Relay) -> None:
        self._service = service
        self._relay = relay

    async def create(self, exchange: Exchange) -> None:
        service, tenant, now = self._service, exchange.tenant, exchange.arrived
        name = service.named.new_name()

        def submit(body: Document) -> NewCache:
            new = read_cache(body, now)
            order = service.order_keeping(new.generation, tenant, new.expires - now, name)
            run.start(order, service.worker.submit, eager=False)
            return new

        try:
            with Run(self._relay) as run:
                new = await exchange.read(submit)
                tokens = await run.prompt_tokens()
            request = encode(exchange.body)
            cache = NamedCache(
                tenant=tenant,
                name=name,
                model=service.models.find(new.generation.model),
                display_name=new.display_name,
                created=now,
                updated=now,
                expires=new.expires,
                tokens=tokens,
                request_bytes=len(request),
            )
            await asyncio.to_thread(service.named.add, cache, request)
        except BaseException:  # nobody will learn this name
            service.worker.release(tenant, name)
            raise
        await exchange.answer(_described(cache))

    async def get(self, exchange: Exchange) -> None:
        await exchange.answer(_described(await asyncio.to_thread(self._find, exchange)))

    async def update(self, exchange: Exchange) -> None:
        def extend(body: Document) -> NamedCache:
            now = exchange.arrived
            cache = replace(self._find(exchange), updated=now, expires=read_expiry(body, now))
            self._service.named.update(cache)
            self._service.worker.renew(cache.tenant, cache.name, cache.expires - now)
            return cache

        await exchange.answer(_described(await exchange.read(extend)))

    async def delete(self, exchange: Exchange) -> None:
        def remove() -> None:
            self._service.named.remove(cache := self._find(exchange))
            self._service.worker.release(cache.tenant, cache.name)

        await asyncio.to_thread(remove)
        await exchange.answer({})

    async def list(self, exchange: Exchange) -> None:
        query = exchange.request.query
        if not (asked := query.get("pageSize", "0")).isdecimal() or len(asked) > 10:
            raise InvalidInputError("pageSize must be a whole number", "pageSize")
        size = min(int(asked) or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        caches = await asyncio.to_thread(self._service.named.of, exchange.tenant)
        rest = [cache for cache in caches if cache.name > PREFIX + query.get("pageToken", "")]
        more = {"nextPageToken": rest[size - 1].name.removeprefix(PREFIX)} if len(rest) > size else {}
        await exchange.answer({"cachedContents": [_described(cache) for cache in rest[:size]], **more})

    def _find(self, exchange: Exchange) -> NamedCache:
        return self._service.named.get(exchange.tenant, exchange.request.match_info["id"])


def _described(cache: NamedCache) -> Document:
    times = cache.created, cache.updated, cache.expires
    return describe(cache.name, cache.model, cache.display_name, *times, cache.tokens)
