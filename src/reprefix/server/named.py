"""The records of Gemini's named caches. The engine's leases keep their KV.

A cache is two values in a store: what is said of it, and the request that made it. The first is written first
and removed last, so that a crash leaves no content that nothing will expire. Nothing is remembered outside
the store, which another server may share.
"""

import secrets
from collections.abc import Callable, MutableMapping
from contextlib import suppress

import msgspec

from reprefix.errors import LeaseRefusedError
from reprefix.sizes import format_bytes
from reprefix.web.statuses import RefusedError

PREFIX = "cachedContents/"
MAX_TENANT_BYTES = 256 * 2**20

_ABOUT, _REQUEST = "about", "request"


class NamedCache(msgspec.Struct, frozen=True, kw_only=True):
    tenant: str
    name: str
    model: str
    display_name: str
    created: float
    updated: float
    expires: float
    tokens: int
    request_bytes: int


class NamedCaches:
    def __init__(self, store: MutableMapping[str, bytes], clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._live()

    def new_name(self) -> str:
        """Names sort by age, which keeps a listing's pages stable."""
        return f"{PREFIX}{int(self._clock() * 1000):012x}{secrets.token_hex(8)}"

    def add(self, cache: NamedCache, request: bytes) -> None:
        held = sum(other.request_bytes for other in self._live() if other.tenant == cache.tenant)
        if held + len(request) > MAX_TENANT_BYTES:
            raise LeaseRefusedError(
                f"one key's named caches may hold {format_bytes(MAX_TENANT_BYTES)} of content"
            )
        self.update(cache)
        try:
            self._store[_key(cache.tenant, cache.name, _REQUEST)] = request
        except Exception:
            self.remove(cache)
            raise

    def update(self, cache: NamedCache) -> None:
        self._store[_key(cache.tenant, cache.name, _ABOUT)] = msgspec.json.encode(cache)

    def get(self, tenant: str, name: str) -> NamedCache:
        if (cache := self._load(_key(tenant, name, _ABOUT))) is None:
            raise _not_found()
        return cache

    def request(self, cache: NamedCache) -> bytes:
        if (request := self._store.get(_key(cache.tenant, cache.name, _REQUEST))) is None:
            self.remove(cache)
            raise _not_found()
        return request

    def of(self, tenant: str) -> list[NamedCache]:
        return self._live(f"{tenant}.")

    def remove(self, cache: NamedCache) -> None:
        for part in (_REQUEST, _ABOUT):
            self._discard(_key(cache.tenant, cache.name, part))

    def _live(self, prefix: str = "") -> list[NamedCache]:
        """Oldest first. Looking at a cache removes it if it has expired."""
        keys = {key.rpartition(".")[0] for key in list(self._store) if key.startswith(prefix)}
        return [cache for key in sorted(keys) if (cache := self._load(f"{key}.{_ABOUT}"))]

    def _load(self, key: str) -> NamedCache | None:
        if (about := self._store.get(key)) is None:
            if key not in list(self._store):  # lost, as against written by a later version
                self._discard(key.removesuffix(_ABOUT) + _REQUEST)
            return None
        cache = msgspec.json.decode(about, type=NamedCache)
        if cache.expires > self._clock():
            return cache
        self.remove(cache)
        return None

    def _discard(self, key: str) -> None:
        with suppress(KeyError):
            del self._store[key]


def _key(tenant: str, name: str, part: str) -> str:
    return f"{tenant}.{name.removeprefix(PREFIX)}.{part}"


def _not_found() -> RefusedError:
    return RefusedError(403, "CachedContent not found (or permission denied)")
