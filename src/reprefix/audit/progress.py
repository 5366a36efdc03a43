"""Progress on standard error, for runs long enough to need it."""

import time
from collections.abc import Callable
from typing import TextIO

_TERMINAL_STEP_S, _FILE_STEP_S = 0.5, 5.0


class ProgressLine:
    """A terminal gets one line, rewritten. A file or a pipe gets a line now and then."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock, self._live = stream, clock, stream.isatty()
        self._step_s = _TERMINAL_STEP_S if self._live else _FILE_STEP_S
        self._due = clock() + self._step_s

    def begin(self, stage: str, size: int) -> Callable[[int], None]:
        done = 0

        def advance(step: int) -> None:
            nonlocal done
            done += step
            if self._clock() >= self._due:
                self._due = self._clock() + self._step_s
                self._show(f"{stage} {min(1, done / size):.0%}" if size else f"{stage} {done / 1e6:,.0f} MB")

        return advance

    def clear(self) -> None:
        if self._live:
            self._show("")

    def _show(self, text: str) -> None:
        self._stream.write(f"\r{text:<24}\r" if self._live else f"{text}\n")
        self._stream.flush()
