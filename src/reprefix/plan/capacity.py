"""Hit rate against cache size, by replaying prompts on the engine's own tree and eviction."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from reprefix.prefix import PrefixTree

_POINTS = 13  # four powers of ten


@dataclass(frozen=True, slots=True)
class Blocks:
    """One prompt, cut into blocks that are reused whole or not at all."""

    namespace: Hashable
    ids: Sequence[Hashable]
    sizes: Sequence[int]  # the room that each block takes, in tokens
    tokens: int


class BoundedCache:
    """An engine's cache without the engine: least recently used ends go first."""

    def __init__(self, capacity_tokens: float = math.inf) -> None:
        self._tree: PrefixTree[int] = PrefixTree()
        self._capacity = capacity_tokens
        self._largest_block = 1
        self.held_tokens = 0

    def serve(self, prompt: Blocks) -> int:
        """Store a prompt. Returns how many of its tokens were there already."""
        known = self._tree.insert(prompt.namespace, prompt.ids, prompt.sizes)
        if added := prompt.sizes[known:]:
            self.held_tokens += sum(added)
            self._largest_block = max(self._largest_block, *added)
        while (excess := self.held_tokens - self._capacity) > 0:
            self.held_tokens -= sum(self._tree.evict(math.ceil(excess / self._largest_block)))
        return min(prompt.tokens, sum(prompt.sizes[:known]))


@dataclass(frozen=True, slots=True)
class Point:
    capacity_tokens: int
    hit_rate: float  # the share of prompt tokens found in the cache


def replay(prompts: Sequence[Blocks], capacity_tokens: int | None = None) -> Point:
    """Without a bound, the point's capacity is the size that holds everything."""
    cache = BoundedCache(math.inf if capacity_tokens is None else capacity_tokens)
    hit_rate = sum(map(cache.serve, prompts)) / max(1, sum(prompt.tokens for prompt in prompts))
    return Point(cache.held_tokens if capacity_tokens is None else capacity_tokens, hit_rate)


def curve(prompts: Sequence[Blocks]) -> list[Point]:
    """Points at round sizes. The last one holds everything."""
    unbounded = replay(prompts)
    sizes = list(_round_sizes(below=unbounded.capacity_tokens))[-_POINTS:]
    return [*(replay(prompts, size) for size in sizes), unbounded]


def _round_sizes(below: int) -> Iterator[int]:
    for power in count(3):
        for digit in (1, 2, 5):
            if (size := digit * 10**power) >= below:
                return
            yield size
