"""Carries the engine's events from its thread to the event loop.

The two share the GIL and often the cores. So one wake-up serves all the events of a step, and a reply that
nobody watches grow wakes the loop only at its start and its end.
"""

import asyncio
from collections import deque
from contextlib import suppress

from reprefix.engine.job import Event, Token


class Relay:
    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._is_called = False

    def wake(self, loop: asyncio.AbstractEventLoop, reader: asyncio.Event) -> None:
        """Safe on any thread."""
        self._due.append(reader)
        if not self._is_called:
            self._is_called = True
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        self._is_called = False  # first, so that whatever is added from here on calls again
        while self._due:
            self._due.popleft().set()


class Inbox:
    """The events of one request's jobs, each after the number of its job's first sample."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event]] = deque()
        self._arrived = asyncio.Event()

    def put(self, eager: bool, first_sample: int, event: Event) -> None:
        self._events.append((first_sample, event))
        if eager or type(event) is not Token:
            self._relay.wake(self._loop, self._arrived)

    async def take(self) -> list[tuple[int, Event]]:
        """All that has come, and at least one."""
        while not self._events:
            await self._arrived.wait()
            self._arrived.clear()
        return [self._events.popleft() for _ in range(len(self._events))]
