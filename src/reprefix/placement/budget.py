"""The most that pings may cost."""

from collections import defaultdict
from typing import Protocol

_HOUR_S = 3600


class Budget(Protocol):
    async def reserve(self, usd: float, now: float) -> bool:
        """Set aside the most that a ping can cost. False, with nothing set aside, if that does not fit."""

    async def settle(self, reserved_usd: float, spent_usd: float, reserved_at: float) -> None:
        """Replace a reservation by what the ping did cost."""


class DailyBudget:
    """Holds over any 24 hours, not only from midnight to midnight."""

    def __init__(self, usd_per_day: float) -> None:
        self._limit = usd_per_day
        self._hours: defaultdict[int, float] = defaultdict(float)

    async def reserve(self, usd: float, now: float) -> bool:
        hour = int(now // _HOUR_S)
        for past in [each for each in self._hours if each < hour - 24]:
            del self._hours[past]
        if fits := sum(self._hours.values()) + usd <= self._limit:
            self._hours[hour] += usd
        return fits

    async def settle(self, reserved_usd: float, spent_usd: float, reserved_at: float) -> None:
        self._hours[int(reserved_at // _HOUR_S)] += spent_usd - reserved_usd
