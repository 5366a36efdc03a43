"""Writes entries on a thread of its own, which touches only bytes. The engine's thread calls all of this.

A whole page in the host's memory is lent rather than copied. It holds back no request: if its memory is
wanted before its turn, it is copied then, or dropped once too many copies wait.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.disk.memory import PageBytes
from reprefix.engine.disk.store import Store

MAX_BACKLOG_BYTES = 1 << 30
FLUSH_S = 6.0  # with the server's time to drain and Python's to exit, stopping takes under 15 s


@dataclass(slots=True)
class _Write:
    used_ns: int
    lent: int | None = None  # the page whose memory it reads
    done: Future[None] = field(init=False)


class Writer:
    def __init__(self, store: Store, memory: PageBytes) -> None:
        self._store, self._memory = store, memory
        self._thread = ThreadPoolExecutor(1, "disk")
        self._pending: dict[str, _Write] = {}

    def keep_page(self, name: str, page: int, tokens: int, used_ns: int) -> None:
        """See that the page's first tokens are stored under this name."""
        if name in self._pending or self._store.has(name):
            return
        if tokens == PAGE_TOKENS and (payload := self._memory.lend(page)):
            self._queue(name, payload, _Write(used_ns, page))
        else:
            self._queue_copy(name, page, tokens, used_ns)

    def reclaim(self, page: int) -> None:
        """The page's memory is about to be overwritten."""
        for name, write in [(name, write) for name, write in self._pending.items() if write.lent == page]:
            del self._pending[name]
            if write.done.cancel():
                self._queue_copy(name, page, PAGE_TOKENS, write.used_ns)
            else:
                wait([write.done])

    def run(self, task: Callable[[], None]) -> None:
        """Do something small, after what is queued."""
        self._thread.submit(task)

    def reap(self) -> None:
        """Forget the writes that have ended. They end in order."""
        while (name := next(iter(self._pending), None)) and self._pending[name].done.done():
            del self._pending[name]

    def flush(self) -> None:
        """Wait for what is queued. Pages that take too long are dropped."""
        wait([self._thread.submit(lambda: None)], FLUSH_S)
        for write in self._pending.values():
            write.done.cancel()
        self.reap()

    def _queue_copy(self, name: str, page: int, tokens: int, used_ns: int) -> None:
        copies = sum(write.lent is None for write in self._pending.values())
        if copies * self._memory.size < MAX_BACKLOG_BYTES:
            self._queue(name, self._memory.copy(page, tokens), _Write(used_ns))

    def _queue(self, name: str, payload: memoryview, write: _Write) -> None:
        def store() -> None:
            self._store.write(name, payload)
            self._store.touch({name: write.used_ns})

        write.done = self._thread.submit(store)
        self._pending[name] = write
