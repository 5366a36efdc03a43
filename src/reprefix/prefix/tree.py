"""A radix tree over sequences of ids, with one value for each id.

Invariants:
- Every node but a root holds at least one id, and as many values as ids. A root has children.
- A node's pin count is the number of live pins on it or beneath it.
- `_idle` holds exactly the unpinned nodes, least recently used first. A node stands after all its
  descendants there, so the first one is always a leaf.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Value = TypeVar("Value")


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    """The length of the common start of two sequences of one type."""
    low, high = 0, min(len(left), len(right))
    if left[:high] == right[:high]:
        return high
    # Bisection compares slices in C, which beats a Python loop over the items.
    while high - low > 1:
        middle = (low + high) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle
    return low


@dataclass(eq=False, slots=True)
class _Node(Generic[Value]):
    key: Hashable  # its name among its siblings: the first id, or a root's namespace
    parent: "_Node[Value] | None"
    ids: tuple[Hashable, ...] = ()
    values: tuple[Value, ...] = ()
    children: "dict[Hashable, _Node[Value]]" = field(default_factory=dict)
    pins: int = 0

    def upward(self) -> "Iterator[_Node[Value]]":
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


@dataclass(frozen=True, slots=True)
class Match(Generic[Value]):
    """Where a sequence leaves the tree. It is valid until the tree next changes."""

    length: int
    _node: _Node[Value] | None
    _taken: int  # how many of that node's ids matched

    @property
    def values(self) -> list[Value]:
        """The value of each matched id."""
        values: list[Value] = []
        for node in reversed(list(self._node.upward()) if self._node else []):
            values += node.values
        return values[: self.length]

    @property
    def successors(self) -> Iterator[Value]:
        """The values of the ids that follow the match in the tree, newest branch first."""
        if self._node is None:
            return iter(())
        if self._taken < len(self._node.ids):
            return iter((self._node.values[self._taken],))
        return (child.values[0] for child in reversed(self._node.children.values()))


class Pin:
    """Keeps a path in the tree until it is released. A second release does nothing."""

    def __init__(self, length: int, release: Callable[[], None] | None) -> None:
        self.length = length
        self._release = release

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()


class PrefixTree(Generic[Value]):
    """Namespaces share one order of eviction and nothing else."""

    def __init__(self) -> None:
        self._roots: dict[Hashable, _Node[Value]] = {}
        self._idle: OrderedDict[_Node[Value], None] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def match(self, namespace: Hashable, ids: Sequence[Hashable]) -> Match[Value]:
        """Find the longest stored prefix of `ids`. This changes nothing, not even the order of eviction."""
        node = self._roots.get(namespace)
        ids = tuple(ids)
        length = taken = 0
        while node and taken == len(node.ids) and length < len(ids) and ids[length] in node.children:
            node = node.children[ids[length]]
            taken = common_length(node.ids, ids[length : length + len(node.ids)])
            length += taken
        return Match(length, node, taken)

    def insert(self, namespace: Hashable, ids: Sequence[Hashable], values: Sequence[Value]) -> int:
        """Store a path and mark it as used. Returns how many ids were known; these keep their values."""
        if len(ids) != len(values):
            raise ValueError(f"{len(ids)} ids need as many values, not {len(values)}")
        if not ids:
            return 0
        match = self.match(namespace, ids)
        node = self._end_of(match) or self._roots.setdefault(namespace, _Node(namespace, None))
        if (known := match.length) < len(ids):
            if node.parent is None or node.children or node.pins:
                leaf = node.children[ids[known]] = _Node(ids[known], node)
                node = leaf
            node.ids += tuple(ids[known:])
            node.values += tuple(values[known:])
            self._size += len(ids) - known
        self._touch(node)
        return known

    def pin(self, namespace: Hashable, ids: Sequence[Hashable]) -> Pin:
        """Protect the stored prefix of `ids` from eviction. Releasing it counts as a use."""
        match = self.match(namespace, ids)
        end = self._end_of(match)
        if end is None or not match.length:
            return Pin(0, None)
        for node in end.upward():
            node.pins += 1
            self._idle.pop(node, None)
        return Pin(match.length, lambda: self._unpin(end))

    def evict(self, count: int) -> list[Value]:
        """Drop up to `count` ids from the ends of the least recently used leaves, and return their values."""
        dropped: list[Value] = []
        while self._idle and len(dropped) < count:
            leaf = next(iter(self._idle))
            kept = max(0, len(leaf.ids) - (count - len(dropped)))
            dropped += leaf.values[kept:]
            leaf.ids, leaf.values = leaf.ids[:kept], leaf.values[:kept]
            if not kept:
                self._remove(leaf)
        self._size -= len(dropped)
        return dropped

    def oldest(self) -> Sequence[Value]:
        """The values of the leaf that `evict` would shorten next."""
        return next(iter(self._idle)).values if self._idle else ()

    def values(self) -> Iterator[Value]:
        return (value for node in self._nodes() for value in node.values)

    def check(self) -> None:
        """Assert the invariants."""
        nodes = [node for node in self._nodes() if node.parent]
        rank = {node: index for index, node in enumerate(self._idle)}
        assert all(root.children for root in self._roots.values())
        assert self._size == sum(len(node.ids) for node in nodes)
        assert set(rank) == {node for node in nodes if not node.pins}
        for node in nodes:
            assert len(node.ids) == len(node.values) > 0
            assert node.parent and node.parent.children[node.ids[0]] is node
            assert node.pins >= sum(child.pins for child in node.children.values())
            assert node.pins or all(rank[child] < rank[node] for child in node.children.values())

    def _nodes(self) -> Iterator[_Node[Value]]:
        pending = list(self._roots.values())
        while pending:
            node = pending.pop()
            yield node
            pending += node.children.values()

    def _end_of(self, match: Match[Value]) -> _Node[Value] | None:
        """The node that ends where the match does. A split's lower half keeps its identity, for pins."""
        lower, taken = match._node, match._taken
        if lower is None or lower.parent is None or taken == len(lower.ids):
            return lower
        upper = _Node(lower.key, lower.parent, lower.ids[:taken], lower.values[:taken], pins=lower.pins)
        lower.parent.children[upper.key] = upper
        lower.key, lower.parent = lower.ids[taken], upper
        lower.ids, lower.values = lower.ids[taken:], lower.values[taken:]
        upper.children[lower.key] = lower
        return upper

    def _touch(self, end: _Node[Value]) -> None:
        for node in end.upward():
            if not node.pins:
                self._idle[node] = None
                self._idle.move_to_end(node)

    def _unpin(self, end: _Node[Value]) -> None:
        for node in end.upward():
            node.pins -= 1
        self._touch(end)

    def _remove(self, leaf: _Node[Value]) -> None:
        assert leaf.parent
        del self._idle[leaf], leaf.parent.children[leaf.key]
        if leaf.parent.parent is None and not leaf.parent.children:
            del self._roots[leaf.parent.key]
