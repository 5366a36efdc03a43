"""The requests so far, and which of them a new one most resembles.

Invariant: each index maps a key to the latest request that had it, and is bounded.
"""

from bisect import bisect_left
from collections import Counter
from itertools import islice

from msgspec import Struct

from reprefix.diagnosis.observation import SKETCHED_BYTES, Observation
from reprefix.prefix import common_length
from reprefix.providers import Chain
from reprefix.providers.outline import UNSEEN
from reprefix.providers.recent import Recent

_CAPACITY = 400_000
_LATEST_HOLDERS = 3
_TELLING_BYTES = 64  # segments this long rarely have the same length by chance


class Visit(Struct, eq=False, gc=False):
    index: int
    observation: Observation
    time: float
    tokens: int
    length: int  # in the finest positions of its chain
    broke_at: int | None = None  # the segment where its content left an earlier request's
    read_unwritten: bool = False  # it, or one that it raced with, read what no earlier request had sent


class Known(Struct, frozen=True, gc=False):
    """The longest prefix that the same cache has been sent before."""

    position: int  # in `Chain.finest`, or -1
    tokens: int
    earlier: Visit | None
    extends: bool  # that request ended there


class Likeness(Struct, frozen=True, gc=False):
    earlier: Visit
    common: int  # how many leading segments are the same
    later_bytes: int  # of segments past those that are the same, or may be alike
    continues: bool  # past those, the new request holds the earlier one's last turn


class History:
    def __init__(self) -> None:
        self._prefixes: Recent[Visit] = Recent(_CAPACITY)
        self._segments: Recent[Visit] = Recent(_CAPACITY // 2)
        self._fingerprints: Recent[Visit] = Recent(_CAPACITY // 4)
        self._last: Visit | None = None

    def add(self, visit: Visit, chain: Chain) -> None:
        self._prefixes.store(chain.finest[0], visit)
        self._segments.store(chain.outline.segments.ids, visit)
        for _, fingerprints in visit.observation.sketches:
            self._fingerprints.store(fingerprints, visit)
        self._last = visit

    def known(self, chain: Chain) -> Known:
        names, tokens = chain.finest
        position = bisect_left(names, True, key=lambda name: self._prefixes.get(name) is None) - 1
        earlier = self._prefixes.get(names[position]) if position >= 0 else None
        if earlier is None:
            return Known(-1, 0, None, extends=False)
        # A last block that has grown is another block.
        extends = position + 1 + bool(chain.outline.blocks) >= earlier.length
        return Known(position, min(tokens[position], earlier.tokens), earlier, extends)

    def likenesses(self, visit: Visit, first_new: int, known: Known) -> list[Likeness]:
        """Compare with the requests that hold this one's segments from `first_new` on, or text like them."""
        ids, sizes = visit.observation.outline.segments.ids, visit.observation.outline.segments.sizes
        held = [at for at in range(first_new, len(ids)) if ids[at] != UNSEEN and self._segments.get(ids[at])]
        holders = dict.fromkeys(self._segments.get(ids[at]) for at in reversed(held))
        candidates = list(islice(holders, _LATEST_HOLDERS))
        if held:
            candidates.append(self._segments.get(ids[max(held, key=sizes.__getitem__)]))
        alike = self._alike(visit.observation, first_new)
        if not known.extends:
            candidates.append(known.earlier or self._last)
        # A conversation that goes on from an earlier request can only have left one that came after that.
        since = (
            known.earlier.index
            if known.earlier and known.extends and 1 in visit.observation.outline.replies
            else -1
        )
        return [
            _likeness(visit.observation, earlier, alike[earlier])
            for earlier in dict.fromkeys([*candidates, *alike])
            if earlier and earlier.index > since and earlier.observation.tenant == visit.observation.tenant
        ]

    def _alike(self, observation: Observation, first_new: int) -> Counter[Visit]:
        """For each request with text like a new segment's, about how many bytes are alike."""
        alike: Counter[Visit] = Counter()
        segments = observation.outline.segments
        for at, fingerprints in observation.sketches:
            if at >= first_new and not self._segments.get(segments.ids[at]):
                voters = list(map(self._fingerprints.get, fingerprints))
                for earlier in dict.fromkeys(voters):
                    votes = voters.count(earlier)
                    if earlier and (votes > 1 or earlier in voters[:2]):
                        alike[earlier] += segments.sizes[at] * min(votes + 2, len(voters)) // len(voters)
        return alike


def _likeness(observation: Observation, earlier: Visit, alike_bytes: int) -> Likeness:
    new, old = observation.outline.segments, earlier.observation.outline.segments
    common = common_length(new.ids, old.ids)
    later, later_bytes = set(old.ids[common:]), alike_bytes
    for at in range(common, len(new.ids)):
        size = new.sizes[at]
        if new.ids[at] in later or (
            at < min(len(old.ids), new.starts[2]) and size == old.sizes[at] >= _TELLING_BYTES
        ):
            later_bytes += size
    if common < min(len(new.ids), len(old.ids)):
        size = min(new.sizes[common], old.sizes[common])
        unsketched = common < new.starts[1] or (common < new.starts[2] and size < SKETCHED_BYTES)
        if unsketched or observation.outline.replies.find(1, 0, common) >= 0:
            later_bytes += size  # a tool, a short instruction or a turn of one conversation: perhaps an edit
    return Likeness(earlier, common, later_bytes, _continues(observation, earlier.observation, common))


def _continues(new: Observation, old: Observation, common: int) -> bool:
    """Whether the earlier request's last segment or last reply comes again, with something after it."""
    ids = old.outline.segments.ids
    ends = {at for at in (len(ids) - 1, old.outline.replies.rfind(1)) if at >= common}
    rest = new.outline.segments.ids[common:-1]
    return any(ids[at] in rest for at in ends)
