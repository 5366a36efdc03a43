"""Groups requests by the template that made them."""

from collections import Counter
from collections.abc import Hashable, Sequence

from reprefix.audit.replay import Judged
from reprefix.diagnosis import Observation
from reprefix.providers.recent import Recent

_LEAST_VOTES = 4  # of a sketch's eight fingerprints
_PROBE_BYTES = 1024


def cluster(judged: Sequence[Judged]) -> list[Hashable]:
    """A key for each request: requests with the same or much the same instructions share one."""
    keys: list[Hashable] = []
    by_head: Recent[Hashable] = Recent(200_000)
    by_fingerprint: Recent[Hashable] = Recent(200_000)
    for index, each in enumerate(judged):
        seen = each.call.observation
        if seen is None:
            keys.append((each.call.producer, each.call.model))
            continue
        head, fingerprints = _head(seen)
        key = by_head.get(head)
        if key is None:
            votes = Counter(filter(None, map(by_fingerprint.get, fingerprints))).most_common(1)
            if votes and votes[0][1] >= min(_LEAST_VOTES, len(fingerprints) - 1):
                key = votes[0][0]
            else:
                key = keys[each.miss.earlier] if each.miss else index + 1
            by_head.store((head,), key)
            by_fingerprint.store(fingerprints, key)
        keys.append(key)
    return keys


def instructions(seen: Observation) -> range:
    """The positions of the system prompt's segments."""
    _, system, messages = seen.outline.segments.starts
    return range(system, messages)


def _head(seen: Observation) -> tuple[Hashable, Sequence[int]]:
    """What tells a template: its longest block of instructions, else its tools, else a long opening."""
    segments, system = seen.outline.segments, instructions(seen)
    if system:
        at = max(system, key=segments.sizes.__getitem__)
    elif system.start:
        return frozenset(segments.ids[: system.start]), ()
    elif segments.sizes[0] >= _PROBE_BYTES:
        at = 0
    else:
        return "", ()
    return segments.ids[at], dict(seen.sketches).get(at, ())
