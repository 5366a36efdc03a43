"""Gemini's explicit caches, which a request names and which cost rent while they last."""

from dataclasses import dataclass

DEFAULT_TTL_S = 3600.0


@dataclass(slots=True)
class NamedCache:
    tokens: int
    created_at: float
    expires_at: float  # using the cache does not move it
    usd_per_million_hour: float

    def holds(self, now: float) -> bool:
        return self.created_at <= now <= self.expires_at

    @property
    def storage_usd(self) -> float:
        return (
            self.tokens / 1e6 * max(0.0, self.expires_at - self.created_at) / 3600 * self.usd_per_million_hour
        )
