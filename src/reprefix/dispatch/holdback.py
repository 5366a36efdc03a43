"""Of many simultaneous requests on one cold prefix, one goes first.

A provider's entry is readable only once the response that writes it has begun, so requests that
leave together all pay to write it. Prefixes are named by chained digests, which include the tenant.

Invariant: `_writers` holds only the prefixes of leads that have not ended.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

DEFAULT_WAIT_S = 5.0


class HoldBack:
    """Call `wait`, then enter `lead` with no `await` between them, so that no other request slips in."""

    def __init__(self, max_wait_s: float = DEFAULT_WAIT_S) -> None:
        self._max_wait_s = max_wait_s
        self._writers: dict[Hashable, asyncio.Future[bool]] = {}

    async def wait(self, prefixes: Sequence[Hashable]) -> float:
        """Wait while another request is writing one of `prefixes`. Returns the seconds waited.

        The wait ends at once if that request fails or leaves, and never outlasts the limit.
        """
        clock = asyncio.get_running_loop().time
        start, waited = clock(), 0.0
        # A follower that was released with this one may by now lead on a longer prefix.
        while waited < self._max_wait_s and (writer := self._writer_of(prefixes)):
            await asyncio.wait([writer], timeout=self._max_wait_s - waited)
            waited = clock() - start
            if not (writer.done() and writer.result()):
                break
        return waited

    @contextmanager
    def lead(self, prefixes: Iterable[Hashable]) -> Iterator[Callable[[], None]]:
        """Hold back the requests that share `prefixes`. Call the yielded function when the response begins.

        Leaving the block without that call counts as failure.
        """
        written: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        claimed = [prefix for prefix in prefixes if prefix not in self._writers]
        self._writers.update(dict.fromkeys(claimed, written))

        def end(success: bool) -> None:
            if not written.done():
                written.set_result(success)
                for prefix in claimed:
                    self._writers.pop(prefix, None)

        try:
            yield lambda: end(True)
        finally:
            end(False)

    def _writer_of(self, prefixes: Sequence[Hashable]) -> "asyncio.Future[bool] | None":
        return next(filter(None, map(self._writers.get, reversed(prefixes))), None)
