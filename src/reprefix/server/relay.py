"""Carries the engine's events from its thread to the event loop.

The two share the GIL and often the cores, so each wake-up of the loop stalls a step. A reply's first token
and its end wake it at once. The tokens between go out for all streams together, at most every PACE_S.
"""

import asyncio
from collections import deque
from contextlib import suppress

from reprefix.engine.job import Event, Token

PACE_S = 0.05


class Relay:
    def __init__(self) -> None:
        self._urgent: deque[asyncio.Event] = deque()
        self._paced: deque[asyncio.Event] = deque()
        self._is_called = self._is_ticking = False

    def wake(self, loop: asyncio.AbstractEventLoop, reader: asyncio.Event, *, urgent: bool) -> None:
        """Safe on any thread."""
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            (self._urgent if urgent else self._paced).append(reader)
            if urgent and not self._is_called:
                self._is_called = True
                loop.call_soon_threadsafe(self._answer)
            elif not urgent and not self._is_ticking:
                self._is_ticking = True
                loop.call_soon_threadsafe(self._tick, loop)

    def _answer(self) -> None:
        self._is_called = False  # first, so that whatever is added from here on calls again
        _wake_all(self._urgent)

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._paced:
            loop.call_later(PACE_S, self._tick, loop)
        else:
            self._is_ticking = False
        _wake_all(self._paced)


def _wake_all(readers: deque[asyncio.Event]) -> None:
    while readers:
        readers.popleft().set()


class Inbox:
    """The events of one request's jobs, each after the number of its job's first sample."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event]] = deque()
        self._arrived = asyncio.Event()
        self._has_token = False

    def put(self, eager: bool, first_sample: int, event: Event) -> None:
        """The tokens of a reply that is not `eager` wait for its end."""
        self._events.append((first_sample, event))
        if type(event) is not Token:
            self._relay.wake(self._loop, self._arrived, urgent=True)
        elif eager:
            self._relay.wake(self._loop, self._arrived, urgent=not self._has_token)
            self._has_token = True

    async def take(self) -> list[tuple[int, Event]]:
        """All that has come, and at least one."""
        while not self._events:
            await self._arrived.wait()
            self._arrived.clear()
        return [self._events.popleft() for _ in range(len(self._events))]
