"""The prefix tree over KV pages.

Invariants:
- The tree maps each token to a page that has the KV of that token and of all before it in the same page.
- Only computed tokens are published, and a page's published part never changes.
- A request writes only to pages that it took itself. To go on from the middle of a page, it copies the page.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Protocol

from reprefix.engine.batching import PAGE_TOKENS, pages_for
from reprefix.engine.job import EVERYONE
from reprefix.engine.pages import PagePool
from reprefix.prefix import Match, Pin, PrefixTree


@dataclass(frozen=True, slots=True)
class Namespace:
    tenant: str = ""
    salt: str = ""
    adapter: str | None = None


class PageMemory(Protocol):
    def clear_page(self, page: int) -> None: ...
    def copy_page(self, source: int, target: int) -> None: ...


@dataclass(eq=False, slots=True)
class Holding:
    """A request's pages. The first `computed` positions have their KV."""

    namespace: Namespace
    table: list[int]
    computed: int
    pin: Pin


class LowerTier(Protocol):
    def recall(self, holding: Holding, tokens: Sequence[int]) -> None:
        """Fill what it can of a new holding's own pages, no further than `tokens`, and set `computed`."""

    def reclaim(self, page: int) -> None:
        """Stop reading a page that is about to be overwritten."""


class PagedCache:
    def __init__(self, pages: int, memory: PageMemory) -> None:
        self.pool = PagePool(pages)
        self.tree: PrefixTree[int] = PrefixTree()
        self.tokens_evicted = 0
        self.lower: LowerTier | None = None
        self._memory = memory
        self._touched = 0

    def reusable(self, namespace: Namespace, tokens: Sequence[int]) -> int:
        return self._match(namespace, tokens)[1].length

    def open(self, namespace: Namespace, tokens: Sequence[int], spare: int = 0) -> Holding | None:
        """Pages for all of `tokens`, with what is cached in place. None unless `spare` pages remain."""
        source, match = self._match(namespace, tokens)
        reused, cached = match.length, match.values
        table = cached[PAGE_TOKENS - 1 :: PAGE_TOKENS]
        pin = self.tree.pin(source, tokens[:reused])
        if not self._make_room(pages_for(len(tokens)) - len(table) + spare):
            pin.release()
            return None
        self.pool.hold(table)
        if reused % PAGE_TOKENS:
            table.append(self._take())
            self._memory.copy_page(cached[-1], table[-1])
        holding = Holding(namespace, table, reused, pin)
        self.extend(holding, len(tokens))
        if self.lower:
            self.lower.recall(holding, tokens[:-1])
            if holding.computed > reused:
                self.publish(holding, tokens)
        return holding

    def extend(self, holding: Holding, length: int) -> bool:
        """Grow the table to `length` positions, if there is room."""
        missing = pages_for(length) - len(holding.table)
        if not self._make_room(missing):
            return False
        for _ in range(missing):
            holding.table.append(self._take())
            # Kernels multiply a page's unwritten part by zero, so it must be finite.
            self._memory.clear_page(holding.table[-1])
        return True

    def publish(self, holding: Holding, tokens: Sequence[int]) -> None:
        """Let other requests reuse what is computed."""
        ids = tuple(tokens[: holding.computed])
        pages = list(
            islice(chain.from_iterable(repeat(page, PAGE_TOKENS) for page in holding.table), len(ids))
        )
        self.pool.hold(pages[self.tree.insert(holding.namespace, ids, pages) :])
        earlier, holding.pin = holding.pin, self.tree.pin(holding.namespace, ids)
        earlier.release()

    def close(self, holding: Holding, tokens: Sequence[int]) -> None:
        """The one way that a request lets go of pages. What it computed stays in the tree."""
        self.publish(holding, tokens)
        holding.pin.release()
        self.pool.release(holding.table)

    def evict(self, tokens: int) -> bool:
        """Drop up to this many of the least recently used tokens. False if none could go."""
        dropped = self.tree.evict(tokens)
        self.pool.release(dropped)
        self.tokens_evicted += len(dropped)
        return bool(dropped)

    def touch_ahead(self, pages: int) -> bool:
        """Touch one of the next `pages` never-used pages, so that no request waits for it to be mapped."""
        page = max(self._touched, self.pool.touched)
        if page >= min(self.pool.touched + pages, self.pool.total):
            return False
        self._memory.clear_page(page)
        self._touched = page + 1
        return True

    def check(self, holdings: Iterable[Holding]) -> None:
        self.tree.check()
        self.pool.check(chain(self.tree.values(), *(holding.table for holding in holdings)))

    def _match(self, namespace: Namespace, tokens: Sequence[int]) -> tuple[Namespace, Match[int]]:
        ids = tuple(tokens[:-1])  # the last token is always computed, for its logits
        sources = namespace, replace(namespace, tenant=EVERYONE, salt="")
        return max(
            ((source, self.tree.match(source, ids)) for source in sources), key=lambda it: it[1].length
        )

    def _take(self) -> int:
        page = self.pool.take()
        if self.lower:
            self.lower.reclaim(page)
        return page

    def _make_room(self, pages: int) -> bool:
        while self.pool.free < pages:
            if not (leaf := self.tree.oldest()):
                return False
            self.evict(leaf[-PAGE_TOKENS:].count(leaf[-1]))  # its last page, and no more
        return True
