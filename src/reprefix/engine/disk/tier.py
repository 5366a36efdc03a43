"""The disk tier as the engine sees it: what goes to disk, and when it comes back."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from reprefix.engine.backend import Backend
from reprefix.engine.batching import PAGE_TOKENS, Batch, Span
from reprefix.engine.cache import Holding, Namespace, PagedCache
from reprefix.engine.disk.leases import StoredLeases
from reprefix.engine.disk.memory import PageBytes
from reprefix.engine.disk.names import Names
from reprefix.engine.disk.pace import Pace
from reprefix.engine.disk.pages import StoredPages
from reprefix.engine.disk.store import Store
from reprefix.engine.leases import Leases
from reprefix.engine.loading import Folders
from reprefix.engine.options import EngineOptions

MIN_TOKENS = 1024


class DiskTier:
    """Brings back the stored leases, and then serves as the cache's lower tier."""

    def __init__(
        self,
        options: EngineOptions,
        folders: Folders,
        backend: Backend,
        cache: PagedCache,
        leases: Leases,
        clock: Callable[[], float],
    ) -> None:
        assert options.cache_dir
        memory = PageBytes(backend)
        names = Names(folders.model, memory.layout, folders.adapters)
        about = f"{options.model} ({backend.name}, {str(backend.dtype).removeprefix('torch.')})"
        store = Store(Path(options.cache_dir).expanduser(), names.folder, about, options.cache_dir_quota)
        self.tokens_read = 0
        self.pace = Pace()
        self._pages = StoredPages(cache, memory, names, store)
        self._leases = StoredLeases(leases, self._pages, clock)
        self._prompts: list[tuple[Namespace, Sequence[int]]] = []
        self.pace.observe(PAGE_TOKENS, _time_a_page(backend))
        memory.prepare(len(store.files()))
        self._leases.restore()
        store.recount()
        cache.lower = self

    def recall(self, holding: Holding, tokens: Sequence[int]) -> None:
        before = holding.computed
        self._pages.load(holding, _whole_pages(tokens), self.pace.race())
        self.tokens_read += max(holding.computed - before, 0)

    def reclaim(self, page: int) -> None:
        self._pages.writer.reclaim(page)

    def offer(self, namespace: Namespace, prompt: Sequence[int]) -> None:
        """Note a prompt that this step has completed. It waits for `save`, so that its reply goes first."""
        if len(prompt) >= MIN_TOKENS:
            self._prompts.append((namespace, _whole_pages(prompt)))

    def save(self) -> None:
        """Queue the writes that a step has called for, before anything is evicted."""
        self._pages.writer.reap()
        while self._prompts:
            self._pages.save(*self._prompts.pop())
        self._leases.save_changes()

    def flush(self) -> None:
        self.save()
        self._pages.writer.flush()


def _whole_pages(tokens: Sequence[int]) -> Sequence[int]:
    return tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]


def _time_a_page(backend: Backend) -> float:
    start = time.perf_counter()
    backend.logits(Batch.of([Span([0] * PAGE_TOKENS, 0, [0], sampled=True)])).cpu()
    return time.perf_counter() - start
