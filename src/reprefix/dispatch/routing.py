"""Which replica gets a request: the one where most of it is warm, as far as balance allows. No I/O.

A replica's cost for a request is the tokens that it would have to compute, plus a charge for being ahead of
the others in recent work or in open requests. So a conversation stays where it is, a cold request goes to the
least worked replica, and a hot prefix is copied once its holder is ahead by several times the copy's cost.

Invariant: a prefix lives at least as long as any that extends it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from reprefix.chat.request import Segment
from reprefix.prefix import chain
from reprefix.providers.recent import Recent

MAX_PREFIXES = 131_072  # for each replica, in about 15 MB
_LONGEST_LIFETIME_S = 86_400.0
_BYTES_PER_TOKEN = 4
_MEDIA_TOKENS = 1_500  # an image or a file costs about this, however many bytes it takes
_REPLY_TOKENS = 128  # the work in a request beyond its prompt
_WORK_HALF_LIFE_S = 300.0  # a quiet fleet forgets, and so keeps a prefix in one place
_FREE_WORK = 1.1  # times the least worked replica's
_FREE_TOKENS = 2048  # and this much more
_WORK_CHARGE = 0.25  # tokens, for each token of work beyond that
_FREE_LOAD = 1.25  # times the mean of open requests
_LOAD_CHARGE = 256  # tokens, for each open request beyond that
_OVERLOAD = 6  # so many beyond it, and no prefix is worth the queue


@dataclass(frozen=True, slots=True)
class Trail:
    """A prompt's prefixes, shortest first: the digest of each, and its length in tokens."""

    names: Sequence[bytes] = ()
    lengths: Sequence[int] = ()

    @classmethod
    def of(cls, root: bytes, segments: Iterable[Segment]) -> "Trail":
        """Engines match inside a message too, so long segments are cut: finely near the prompt's start."""
        pieces: list[bytes] = []
        sizes: list[int] = []
        offset = 0
        for segment in segments:
            rest = segment.identity
            if segment.kind in ("image", "document"):
                pieces.append(rest)
                sizes.append(min(len(rest), _MEDIA_TOKENS * _BYTES_PER_TOKEN))
                continue
            start = 0
            while piece := rest[start : start + min(max(256, offset // 8), 4096)]:
                pieces.append(piece)
                sizes.append(len(piece))
                start += len(piece)
                offset += len(piece)
        lengths = [size // _BYTES_PER_TOKEN for size in accumulate(sizes)]
        return cls([name[:16] for name in chain(root, pieces)], lengths)

    @property
    def tokens(self) -> int:
        return self.lengths[-1] if self.lengths else 0


@dataclass(slots=True)
class _Replica:
    expiries: Recent[float] = field(default_factory=lambda: Recent(MAX_PREFIXES))
    work: float = 0.0
    worked_at: float = 0.0

    def outliving(self, trail: Trail, time: float) -> int:
        """How many of the prompt's prefixes are still held after `time`."""
        return bisect_left(trail.names, True, key=lambda name: (self.expiries.get(name) or time) <= time)

    def cold_tokens(self, trail: Trail, now: float) -> int:
        warm = self.outliving(trail, now)
        return trail.tokens - (trail.lengths[warm - 1] if warm else 0)

    def recent_work(self, now: float) -> float:
        return float(self.work * 0.5 ** (max(0.0, now - self.worked_at) / _WORK_HALF_LIFE_S))


class Router:
    def __init__(self, replicas: Iterable[str]) -> None:
        self._replicas = {name: _Replica() for name in replicas}

    def choose(self, trail: Trail, open_requests: Mapping[str, int], now: float) -> str:
        """Pick one of the replicas in `open_requests`. This changes nothing: `record` the choice."""
        mean_load = sum(open_requests.values()) / len(open_requests)
        work = {name: self._replicas[name].recent_work(now) for name in open_requests}
        # A slow replica has done little work too, but has no room for more.
        least_work = min(work[name] for name, load in open_requests.items() if load <= mean_load)
        free_work = _FREE_WORK * least_work + _FREE_TOKENS

        def cost(name: str) -> tuple[bool, float, float]:
            excess_load = max(0.0, open_requests[name] - _FREE_LOAD * mean_load)
            charges = _LOAD_CHARGE * excess_load + _WORK_CHARGE * max(0.0, work[name] - free_work)
            return (
                excess_load >= _OVERLOAD,
                self._replicas[name].cold_tokens(trail, now) + charges,
                work[name],
            )

        # Ties fall by the prompt, so that proxies which have just started do not all pick the first replica.
        names = list(open_requests)
        turn = trail.names[0][0] % len(names) if trail.names else 0
        return min(names[turn:] + names[:turn], key=cost)

    def warmest(self, trail: Trail, now: float) -> str | None:
        """The replica that holds most of a prompt, if any holds some."""
        cold, name = min((replica.cold_tokens(trail, now), name) for name, replica in self._replicas.items())
        return name if cold < trail.tokens else None

    def record(self, name: str, trail: Trail, now: float, lifetime_s: float) -> None:
        """Note that a replica was sent this prompt, and will hold it for at most `lifetime_s`."""
        replica = self._replicas[name]
        replica.work = replica.recent_work(now) + replica.cold_tokens(trail, now) + _REPLY_TOKENS
        replica.worked_at = max(replica.worked_at, now)
        expiry = now + min(lifetime_s, _LONGEST_LIFETIME_S)
        replica.expiries.store(trail.names[replica.outliving(trail, expiry) :], expiry)

    def readmit(self, name: str, peers: Iterable[str], now: float) -> None:
        """A replica that was away starts level with its peers, or it would draw their warm conversations."""
        replica = self._replicas[name]
        least = min((self._replicas[peer].recent_work(now) for peer in peers if peer != name), default=0.0)
        replica.work, replica.worked_at = max(least, replica.recent_work(now)), now
