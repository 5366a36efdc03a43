"""Runs the engine on a thread of its own, for callers on other threads."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.core import Core
from reprefix.engine.job import Job, Listener, Stats
from reprefix.engine.options import EngineOptions
from reprefix.errors import OverloadedError
from reprefix.sizes import format_bytes

logger = logging.getLogger(__name__)
_IDLE_TICK_S = 1.0  # leases expire on an idle server too


class Worker:
    """Listeners are called on the engine's thread, so they must not block."""

    def __init__(self, options: EngineOptions) -> None:
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._max_waiting = options.max_waiting
        self._closed = False
        self._lock = Lock()  # no order is queued after the last one
        loaded: Future[Core] = Future()
        self._thread = Thread(target=self._run, args=(options, loaded), name="engine", daemon=True)
        self._thread.start()
        self._core = core = loaded.result()
        self.template, self.adapters = core.template, core.adapters
        self.context_tokens = core.backend.shape.context_tokens

    @property
    def alive(self) -> bool:
        return not self._closed

    @property
    def summary(self) -> str:
        backend, pages = self._core.backend, self._core.cache.pool.total
        return (
            f"{backend.device} ({backend.name} path), {str(backend.dtype).removeprefix('torch.')}, "
            f"a cache of {pages * PAGE_TOKENS:,} tokens in {format_bytes(pages * backend.page_bytes)}"
        )

    def submit(self, job: Job, listener: Listener) -> Callable[[], None]:
        """Queue a job, or refuse it at once. The result cancels the job, and may be called at any time."""
        if len(self._core.scheduler.waiting) + self._orders.qsize() >= self._max_waiting:
            raise OverloadedError(f"the queue is full: {self._max_waiting} requests are waiting")
        ticket = self._core.check_in(job, listener)
        with self._lock:
            if self._closed:
                raise OverloadedError("the engine has stopped")
            self._orders.put(partial(self._core.add, ticket))
        return partial(self._orders.put, partial(self._core.abort, ticket))

    def prompt_length(self, job: Job) -> int:
        return len(self._core.expand(job).keys)

    def renew(self, tenant: str, name: str, ttl_s: float) -> None:
        self._orders.put(partial(self._core.leases.renew, tenant, name, ttl_s))

    def release(self, tenant: str, name: str) -> None:
        self.renew(tenant, name, 0)

    def stats(self) -> Stats:
        return self._core.stats()

    def close(self) -> None:
        """Fail the open jobs, flush the disk tier and stop."""
        self._stop_taking_jobs()
        self._thread.join()

    def _stop_taking_jobs(self) -> None:
        with self._lock:
            self._closed = True
            self._orders.put(None)

    def _run(self, options: EngineOptions, loaded: Future[Core]) -> None:
        # Loading here too leaves one OpenMP team. With two, its threads stop spinning and wake slowly.
        try:
            core = Core(options)
        except Exception as error:
            loaded.set_exception(error)
            return
        loaded.set_result(core)
        try:
            while self._follow_orders(core):
                core.step()
        except Exception:
            logger.exception("the engine has stopped")
            self._stop_taking_jobs()
            while self._follow_orders(core):
                pass
        core.abort_all(OverloadedError("the engine has stopped"))
        core.flush()

    def _follow_orders(self, core: Core) -> bool:
        """Carry out what is queued, waiting for it if there is no work. False once told to stop."""
        wait = not core.busy and not core.rest()
        try:
            while order := self._orders.get(wait and not core.busy, _IDLE_TICK_S):
                order()
        except Empty:
            return True
        return False
