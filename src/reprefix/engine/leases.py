"""Keeps prefixes in the cache until they expire, within a budget for each tenant and one overall.

Invariant: a tenant's count of a page is the number of its live leases whose path has that page.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cache import Namespace, PagedCache
from reprefix.engine.job import Lease
from reprefix.errors import LeaseRefusedError
from reprefix.prefix import Pin

TENANT_SHARE, OVERALL_SHARE = 1 / 3, 2 / 3
MAX_LEASES = 1024  # for each tenant; leases that share pages cost memory but no pages


@dataclass(eq=False, slots=True)
class Grant:
    namespace: Namespace
    tokens: tuple[int, ...]
    ttl_s: float
    name: str | None
    expires_at: float
    pages: frozenset[int]
    pin: Pin


@dataclass(slots=True)
class _Account:
    grants: list[Grant] = field(default_factory=list)
    pages: Counter[int] = field(default_factory=Counter)


class Leases:
    def __init__(self, cache: PagedCache, clock: Callable[[], float]) -> None:
        self.on_change: Callable[[Grant, bool], None] = lambda grant, is_live: None
        self._cache = cache
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._pages: Counter[int] = Counter()
        self._next_expiry = float("inf")

    def __iter__(self) -> Iterator[Grant]:
        return (grant for account in self._accounts.values() for grant in account.grants)

    @property
    def pages(self) -> int:
        return len(self._pages)

    def grant(
        self, namespace: Namespace, prompt: Sequence[int], lease: Lease, left_s: float | None = None
    ) -> bool:
        """Pin the start of a prompt that is in the tree. A named lease that does not fit raises.

        `left_s` is what remains of a lease that began before a restart.
        """
        tokens = tuple(prompt[: lease.tokens])
        account = self._accounts.get(namespace.tenant, _Account())
        for grant in account.grants:
            if (grant.name, grant.ttl_s, grant.namespace, grant.tokens) == (
                lease.name,
                lease.ttl_s,
                namespace,
                tokens,
            ):
                self._set_expiry(grant, lease.ttl_s)
                return True
        pages = frozenset(self._cache.tree.match(namespace, tokens).values)
        if refusal := self._refusal(account, pages):
            if lease.name is None:
                return False
            raise LeaseRefusedError(f"a cache of {len(tokens)} tokens does not fit: {refusal}")
        grant = Grant(
            namespace, tokens, lease.ttl_s, lease.name, 0, pages, self._cache.tree.pin(namespace, tokens)
        )
        self._set_expiry(grant, lease.ttl_s if left_s is None else left_s)
        self._accounts[namespace.tenant] = account
        account.grants.append(grant)
        account.pages.update(pages)
        self._pages.update(pages)
        return True

    def hit(self, namespace: Namespace, prompt: Sequence[int]) -> None:
        """Of the unnamed leases that the prompt begins with, renew the longest of each lifetime."""
        prompt, renewed = tuple(prompt), set()
        for grant in sorted(self._grants_of(namespace.tenant), key=lambda grant: -len(grant.tokens)):
            eligible = grant.name is None and grant.ttl_s not in renewed and grant.namespace == namespace
            if eligible and prompt[: len(grant.tokens)] == grant.tokens:
                self._set_expiry(grant, grant.ttl_s)
                renewed.add(grant.ttl_s)

    def renew(self, tenant: str, name: str, ttl_s: float) -> None:
        """Make a named lease last `ttl_s` from now. Zero ends it."""
        for grant in self._grants_of(tenant):
            if grant.name == name:
                self._set_expiry(grant, ttl_s)
        self.expire()

    def expire(self) -> None:
        if (now := self._clock()) >= self._next_expiry:
            for grant in [grant for grant in self if grant.expires_at <= now]:
                self._end(grant)
            self._next_expiry = min((grant.expires_at for grant in self), default=float("inf"))

    def surrender(self, tenant: str) -> None:
        """End a lease for a request that cannot run otherwise: its tenant's first, soonest expiry first."""
        self._end(min(self, key=lambda grant: (grant.namespace.tenant != tenant, grant.expires_at)))

    def check(self) -> None:
        assert self._pages == Counter(page for grant in self for page in grant.pages)
        assert self.pages <= self._cache.pool.total * OVERALL_SHARE
        for account in self._accounts.values():
            assert account.grants and len(account.pages) <= self._cache.pool.total * TENANT_SHARE
        for grant in self:
            assert frozenset(self._cache.tree.match(grant.namespace, grant.tokens).values) == grant.pages

    def _grants_of(self, tenant: str) -> list[Grant]:
        return self._accounts[tenant].grants if tenant in self._accounts else []

    def _refusal(self, account: _Account, pages: frozenset[int]) -> str | None:
        allowed = int(self._cache.pool.total * TENANT_SHARE)
        if len(pages.union(account.pages)) > allowed:
            return (
                f"one key may keep {allowed * PAGE_TOKENS} tokens, a third of the cache memory, "
                f"and this one keeps {len(account.pages) * PAGE_TOKENS} already"
            )
        if len(pages.union(self._pages)) > self._cache.pool.total * OVERALL_SHARE:
            return "the memory for leases is full"
        return f"one key may hold {MAX_LEASES} leases" if len(account.grants) >= MAX_LEASES else None

    def _set_expiry(self, grant: Grant, ttl_s: float) -> None:
        grant.expires_at = self._clock() + ttl_s
        self._next_expiry = min(self._next_expiry, grant.expires_at)
        self.on_change(grant, True)

    def _end(self, grant: Grant) -> None:
        account = self._accounts[grant.namespace.tenant]
        account.grants.remove(grant)
        if not account.grants:
            del self._accounts[grant.namespace.tenant]
        account.pages -= Counter(grant.pages)
        self._pages -= Counter(grant.pages)
        grant.pin.release()
        self.on_change(grant, False)
