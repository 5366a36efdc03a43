"""Cache keys for OpenAI's older models, where a key picks a machine and a machine takes so many requests."""

from collections import deque

from reprefix.chat.request import Request
from reprefix.prefix import digest
from reprefix.providers import Chain
from reprefix.providers.recent import Recent

MAX_SHARDS = 256
HEAD_BYTES = 1024  # the provider routes by about this much of the prompt, so our key splits nothing more
_ROOM = 2 / 3  # a shard takes newcomers up to this share of its limit; the rest is for its conversations


class Keys:
    def __init__(self) -> None:
        self._recent: Recent[deque[float]] = Recent(4_000)  # each key's latest requests
        self._shards: Recent[tuple[int, bool]] = Recent(40_000)  # and whether a request ended at that prefix

    def choose(self, request: Request, chain: Chain, tenant: str, now: float) -> str:
        """One key for each opening of a prompt, and more as it gets hot. A conversation keeps its own."""
        head = b""
        for segment in request.segments:
            if len(head := head + segment.identity[: HEAD_BYTES - len(head)]) == HEAD_BYTES:
                break
        stem = f"reprefix-{digest(tenant=tenant, head=head).hex()[:16]}"
        limit = chain.rules.overflow_per_minute
        last = next(filter(None, map(self._shards.get, reversed(chain.names))), None)
        if last and self._rate(f"{stem}-{last[0]}", now) < limit * (1 if last[1] else _ROOM):
            shard = last[0]
        else:
            roomy = (each for each in range(MAX_SHARDS) if self._rate(f"{stem}-{each}", now) < limit * _ROOM)
            shard = next(roomy, chain.names[-1] % MAX_SHARDS)
        self._shards.store(chain.names[-2:-1], (shard, False))
        self._shards.store(chain.names[-1:], (shard, True))
        key = f"{stem}-{shard}"
        times = self._recent.get(key) or deque(maxlen=int(limit) + 1)
        times.append(now)
        self._recent.store((key,), times)
        return key

    def _rate(self, key: str, now: float) -> int:
        times = self._recent.get(key)
        while times and times[0] <= now - 60:
            times.popleft()
        return len(times or ())
