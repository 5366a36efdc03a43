"""Orders retrieved passages so that requests begin alike."""

from collections import Counter
from collections.abc import Hashable, Iterable
from threading import Lock

from reprefix.prefix import PrefixTree, digest

_MAX_LOOKUPS = 5_000  # for one request, however tangled the orders sent before


class PassageOrder:
    """Starts with the longest run of passages that was sent before, then takes the most often retrieved.

    Make one for an application and keep it. It holds digests of about `capacity` passages, and no text.
    """

    def __init__(self, capacity: int = 100_000) -> None:
        self._capacity = capacity
        self._sent: PrefixTree[None] = PrefixTree()
        self._retrievals: Counter[bytes] = Counter()
        self._lock = Lock()

    def arrange(self, passages: Iterable[str], behind: Hashable = None) -> tuple[list[str], int]:
        """The distinct passages in order, and how many of them repeat a run sent `behind` the same start."""
        texts = {digest(passage=text): text for text in passages}
        with self._lock:
            self._retrievals.update(texts.keys())
            popular = sorted(texts, key=lambda name: (-self._retrievals[name], name))
            run = self._longest_run(behind, {name: len(texts[name]) for name in popular})
            order = list(dict.fromkeys((*run, *popular)))
            self._sent.insert(behind, order, [None] * len(order))
            self._forget()
        return [texts[name] for name in order], len(run)

    def _longest_run(self, behind: Hashable, sizes: dict[bytes, int]) -> tuple[bytes, ...]:
        best, lookups = (0, tuple[bytes, ...]()), 0
        pending = [best]
        while pending and lookups < _MAX_LOOKUPS:
            size, run = found = pending.pop()
            best = found if size > best[0] else best
            longer = ((size + sizes[name], (*run, name)) for name in reversed(sizes))
            pending += [each for each in longer if self._sent.match(behind, each[1]).length > len(run)]
            lookups += len(sizes)
        return best[1]

    def _forget(self) -> None:
        self._sent.evict(len(self._sent) - self._capacity)
        if len(self._retrievals) > self._capacity:
            kept = self._retrievals.most_common(self._capacity // 2)
            self._retrievals = Counter({name: (count + 1) // 2 for name, count in kept})
