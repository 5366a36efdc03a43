"""When to leave a tenant's requests to one model alone, because the upstream does not follow its rules."""

from reprefix.chat.usage import Usage
from reprefix.providers.recent import Recent
from reprefix.proxy.upstream import Call

REFUSAL_PAUSE_S = 600.0
MISSES_TO_PAUSE = 8
_FIRST_MISS_PAUSE_S = 60.0  # short, since a pause forgoes far more than a write can lose
_MOST_DOUBLINGS = 6


class Pauses:
    def __init__(self) -> None:
        self._until: Recent[float] = Recent(2_000)
        self._misses: Recent[int] = Recent(2_000)

    def holds(self, call: Call, now: float) -> bool:
        return now < (self._until.get(_scope(call)) or 0)

    def refused(self, call: Call, now: float) -> None:
        """The upstream took the original and not our patch, so spare its next requests the detour."""
        self._until.store((_scope(call),), now + REFUSAL_PAUSE_S)

    def expected_hit(self, call: Call, usage: Usage, now: float) -> None:
        """Take the bill for a call that should have read. A gateway may bill writes and never read."""
        scope = _scope(call)
        if usage.read:
            self._misses.store((scope,), 0)
        elif usage.all_written and not self.holds(call, now):
            self._misses.store((scope,), misses := (self._misses.get(scope) or 0) + 1)
            if misses >= MISSES_TO_PAUSE:
                doublings = min(misses - MISSES_TO_PAUSE, _MOST_DOUBLINGS)
                self._until.store((scope,), now + _FIRST_MISS_PAUSE_S * 2**doublings)


def _scope(call: Call) -> int:
    return hash((call.tenant, call.request and (call.request.format, call.request.model)))
