"""Gemini's explicit caches, which requests name and which cost rent while they last."""

from dataclasses import dataclass

from reprefix.providers.rules import Rules

DEFAULT_TTL_S = 3600.0


@dataclass(slots=True)
class _Named:
    tokens: int
    rules: Rules
    created_at: float
    expires_at: float  # using the cache does not move it


class NamedCaches:
    def __init__(self) -> None:
        self._all: list[_Named] = []
        self._by_name: dict[str, _Named] = {}

    def create(self, name: str, tokens: int, rules: Rules, now: float, ttl_s: float | None = None) -> None:
        self._by_name[name] = _Named(tokens, rules, now, now + (DEFAULT_TTL_S if ttl_s is None else ttl_s))
        self._all.append(self._by_name[name])

    def keep(self, name: str, now: float, ttl_s: float | None) -> None:
        """Give a live cache a new lifetime, from now on. A lifetime of 0 deletes it."""
        named = self._by_name.get(name)
        if named and ttl_s is not None and now <= named.expires_at:
            named.expires_at = now + ttl_s

    def tokens(self, name: str) -> int | None:
        """What a request that names the cache reads, if its creation was seen."""
        return self._by_name[name].tokens if name in self._by_name else None

    @property
    def storage_usd(self) -> float:
        """The rent of every cache, to its expiry."""
        return sum(
            named.tokens / 1e6 * named.rules.storage_usd_per_million_hour * hours
            for named in self._all
            if (hours := (named.expires_at - named.created_at) / 3600) > 0
        )
