"""Whether reading pages is faster than computing them."""

import math
import time
from collections.abc import Callable

from reprefix.engine.batching import PAGE_TOKENS

HEAD_START_S = 0.1  # a slow first read says little of the next
PAUSE_S = 30.0
_DECAY = 0.9


class Pace:
    """Each recall races against recent prefills. A disk that loses is left alone for a while."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._tokens = self._seconds = 0.0
        self._paused_until = -math.inf

    def observe(self, tokens: int, seconds: float) -> None:
        """Note a step. One of few tokens waits on the weights, so it says nothing of prefill."""
        if tokens >= PAGE_TOKENS:
            self._tokens = self._tokens * _DECAY + tokens
            self._seconds = self._seconds * _DECAY + seconds

    def race(self) -> Callable[[], bool]:
        """Start a recall. The result says, before each page, whether to read it."""
        page_s = PAGE_TOKENS * self._seconds / self._tokens if self._tokens else math.inf
        deadline = self._clock() + HEAD_START_S

        def is_ahead() -> bool:
            nonlocal deadline
            if (now := self._clock()) > deadline:
                self._paused_until = now + PAUSE_S
            deadline += page_s
            return now >= self._paused_until

        return is_ahead
