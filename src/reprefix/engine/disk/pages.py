"""Moves prefixes between the cache and the store.

Invariant: of a prefix's pages, an earlier one counts as more recently used, so a trim takes the end first.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cache import Holding, Namespace, PagedCache
from reprefix.engine.disk.memory import PageBytes
from reprefix.engine.disk.names import Names
from reprefix.engine.disk.store import Store
from reprefix.engine.disk.writer import Writer

_ORDER_NS = 1000


class StoredPages:
    def __init__(self, cache: PagedCache, memory: PageBytes, names: Names, store: Store) -> None:
        self.cache, self.names, self.store = cache, names, store
        self.writer = Writer(store, memory)
        self._memory = memory

    def save(self, namespace: Namespace, tokens: Sequence[int]) -> list[str]:
        """Queue the pages of a cached prefix that are not stored yet. Returns the names of them all."""
        names, now_ns = self.names.pages(namespace, tokens), time.time_ns()
        uses = {name: now_ns - index * _ORDER_NS for index, name in enumerate(names)}
        # Even setting a time can wait for a busy disk's journal.
        self.writer.run(partial(self.store.touch, uses))
        pages = self.cache.tree.match(namespace, tokens).values
        for index, name in enumerate(names):
            start = index * PAGE_TOKENS
            count = min(PAGE_TOKENS, len(tokens) - start)
            self.writer.keep_page(name, pages[start + count - 1], count, uses[name])
        return names

    def load(
        self, holding: Holding, tokens: Sequence[int], goes_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Carry a new holding on towards the end of `tokens`, by reading into the pages that are its own."""
        if holding.computed >= len(tokens):
            return
        names = self.names.pages(holding.namespace, tokens)
        for index in range(holding.computed // PAGE_TOKENS, len(names)):
            if not self.store.has(names[index]) or not goes_on():
                return
            if not self._memory.fill(holding.table[index], partial(self.store.read_into, names[index])):
                holding.computed = index * PAGE_TOKENS
                return
            holding.computed = min((index + 1) * PAGE_TOKENS, len(tokens))
