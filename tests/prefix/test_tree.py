from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from reprefix.prefix import PrefixTree, chain, common_length, digest

paths = st.lists(st.integers(0, 2), max_size=7).map(tuple)
namespaces = st.sampled_from("ab")


def prefixes(namespace, ids):
    return [(namespace, ids[:end]) for end in range(1, len(ids) + 1)]


class TreeAgainstASet(RuleBasedStateMachine):
    """Each value names its own prefix, so the tree's values must be exactly the set of stored prefixes."""

    def __init__(self):
        super().__init__()
        self.tree, self.stored, self.pins = PrefixTree(), set(), []

    def known(self, namespace, ids):
        return [prefix for prefix in prefixes(namespace, ids) if prefix in self.stored]

    @rule(namespace=namespaces, ids=paths)
    def insert(self, namespace, ids):
        assert self.tree.insert(namespace, ids, prefixes(namespace, ids)) == len(self.known(namespace, ids))
        self.stored.update(prefixes(namespace, ids))

    @rule(namespace=namespaces, ids=paths)
    def match(self, namespace, ids):
        match = self.tree.match(namespace, ids)
        assert match.values == self.known(namespace, ids)
        following = {
            (n, path) for n, path in self.stored if (n, path[:-1]) == (namespace, ids[: match.length])
        }
        assert set(match.successors) == following

    @rule(namespace=namespaces, ids=paths)
    def pin(self, namespace, ids):
        self.pins.append((self.tree.pin(namespace, ids), self.known(namespace, ids)))

    @precondition(lambda self: self.pins)
    @rule(index=st.integers(0, 100))
    def release_twice(self, index):
        pin, _ = self.pins.pop(index % len(self.pins))
        pin.release()
        pin.release()

    @rule(count=st.integers(0, 6))
    def evict(self, count):
        free = self.stored - {prefix for _, pinned in self.pins for prefix in pinned}
        dropped = self.tree.evict(count)
        assert set(dropped) <= free
        assert len(dropped) == min(count, len(free))
        self.stored -= set(dropped)

    @invariant()
    def agrees(self):
        self.tree.check()
        assert sorted(self.tree.values()) == sorted(self.stored)


TestTree = TreeAgainstASet.TestCase


def test_eviction_takes_the_least_recently_used_leaf_and_a_match_is_no_use():
    tree = PrefixTree()
    for path in ("abx", "aby", "abz", "abx"):
        tree.insert(None, path, path)
    tree.match(None, "aby")
    assert [tree.evict(1) for _ in range(5)] == [["y"], ["z"], ["x"], ["b"], ["a"]]


@given(paths, paths, paths)
def test_common_length(start, left, right):
    assert common_length((*start, "l", *left), (*start, "r", *right)) == len(start)
    assert common_length(start, start + right) == len(start)


def test_digests_tell_fields_apart():
    names = {
        digest(salt="a", adapter=""),
        digest(salt="", adapter="a"),
        digest(salt="a"),
        digest(adapter="a"),
    }
    assert len(names) == 4
    assert chain(b"root", [b"ab", b"c"])[-1] != chain(b"root", [b"a", b"bc"])[-1]
    assert chain(b"root", [b"a", b"b"])[0] == chain(b"root", [b"a"])[0] != chain(b"other", [b"a"])[0]
