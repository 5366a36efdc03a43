"""The one model of a provider's cache: what a request reads, writes and pays in full.

Invariant: an entry outlives its expiry until the bound on size pushes it out, so that a late request can be
told from a first one.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from msgspec import Struct

from reprefix.chat.usage import Usage
from reprefix.providers.chain import Chain
from reprefix.providers.recent import Recent

READABLE_AFTER_S = 0.5  # where the time to first token is not known

_EARLIEST_LOOKUPS, _LATEST_LOOKUPS = 2, 50  # of explicit breakpoints, under OpenAI's rules

Markers = Mapping[int, float]
"""The lifetime in seconds that is asked for at each marked position."""


class Write(Struct, gc=False):
    """What one request stored. Later hits raise `read_to`, the longest of its prefixes that was read."""

    readable_at: float
    read_to: int = 0


class Entry(Struct, frozen=True, gc=False):
    write: Write
    tokens: int
    ttl_s: float
    expires_at: float
    pushed_out_at: float  # how many tokens will have been stored in all when a bounded cache drops it


class Plan(Struct, frozen=True, gc=False):
    usage: Usage
    hit: int  # the position read, or -1; for a cache without markers, a position in `Chain.finest`
    writes: Markers


class Outcome(Struct, frozen=True, gc=False):
    usage: Usage
    hit: int
    write: Write


class Cache:
    """Chains carry their rules and their scope, so one cache serves any mix of models, hosts and tenants."""

    def __init__(self, max_entries: int = 400_000) -> None:
        self._entries: Recent[Entry] = Recent(max_entries)
        self._stored_tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def entry(self, name: int) -> Entry | None:
        """The entry of that name, though it be expired or not yet readable."""
        return self._entries.get(name)

    def entries(self, chain: Chain) -> list[Entry | None]:
        """The `entry` at each position."""
        return self._entries.get_all(chain.names)

    def is_live(self, name: int, now: float) -> bool:
        entry = self._entries.get(name)
        return (
            entry is not None
            and entry.write.readable_at <= now <= entry.expires_at
            and self._stored_tokens <= entry.pushed_out_at
        )

    def longest(self, chain: Chain, now: float) -> int:
        """The last position with a live entry, whether or not a marker reaches it, or -1."""
        return next((at for at in reversed(range(len(chain))) if self.is_live(chain.names[at], now)), -1)

    def peek(self, chain: Chain, now: float, markers: Markers | None = None) -> Usage:
        """What `send` would bill."""
        return self.plan(chain, now, markers).usage

    def send(
        self,
        chain: Chain,
        now: float,
        markers: Markers | None = None,
        readable_after_s: float = READABLE_AFTER_S,
    ) -> Outcome:
        """Serve a request that starts at `now`. `markers`, if given, replace the client's own."""
        plan = self.plan(chain, now, markers)
        return Outcome(plan.usage, plan.hit, self.commit(chain, now, plan, readable_after_s))

    def plan(self, chain: Chain, now: float, markers: Markers | None = None) -> Plan:
        """The first half of `send`, which changes nothing."""
        if chain.outline.blocks:
            return Plan(*self._match_prefix(chain, now), {})
        markers = chain.markers if markers is None else markers
        names, writes = chain.names, breakpoints(chain, markers)
        hits = (at for at in _lookups(chain, markers) if self.is_live(names[at], now))
        hit = paid_to = next(hits, -1)
        last_long = _last_long(chain, writes)
        if chain.rules.matching == "message-ends" and last_long >= 0:
            # OpenAI bills again what a longer write covers and only a shorter entry holds.
            held = (at for at in (hit, *hits) if at >= 0 and self._is_long(chain, at))
            paid_to = hit if (long := next(held, -1)) >= last_long else long
        return Plan(self._bill(chain, hit, paid_to, last_long, writes), hit, writes)

    def commit(self, chain: Chain, now: float, plan: Plan, readable_after_s: float) -> Write:
        """The second half: renew what was read and store what was written."""
        write = Write(now + readable_after_s)
        if chain.outline.blocks:
            self._stored_tokens += plan.usage.fresh
            self._store_prefixes(chain, now, plan.hit, write)
        else:
            self._stored_tokens += plan.usage.all_written
            self._store_breakpoints(chain, now, plan.hit, plan.writes, write)
        return write

    def _match_prefix(self, chain: Chain, now: float) -> tuple[Usage, int]:
        names, tokens = chain.finest
        hit = bisect_left(names, True, key=lambda name: not self.is_live(name, now)) - 1
        read = min(tokens[hit], chain.total - 1) if hit >= 0 else 0
        if read and (unsettled := chain.rules.unsettled_tokens):
            before = self._entries.get(names[hit])
            if before and 0 <= chain.total - before.tokens < unsettled:
                read = max(0, min(read, before.tokens - unsettled))
        read -= read % chain.rules.block_tokens
        read = read if read >= chain.rules.minimum_tokens else 0
        return Usage(fresh=chain.total - read, read=read), hit

    def _bill(self, chain: Chain, hit: int, paid_to: int, last_long: int, writes: Markers) -> Usage:
        """Each token past the hit is billed once, at the longest lifetime that covers it."""
        read = self._length(chain, hit)
        long_end = chain.tokens[last_long] if last_long > paid_to else 0
        long = max(0, long_end - self._length(chain, paid_to))
        end = max(read, long_end, chain.tokens[max(writes)] if writes and max(writes) > hit else 0)
        written = end - max(read, long_end)
        return Usage(fresh=chain.total - end, read=end - written - long, written=written, written_long=long)

    def _length(self, chain: Chain, position: int) -> int:
        """The writer's count is the better one: it is exact where its whole prompt was counted and stored."""
        entry = self._entries.get(chain.names[position]) if position >= 0 else None
        return min(entry.tokens, chain.total) if entry else 0

    def _is_long(self, chain: Chain, position: int) -> bool:
        entry = self._entries.get(chain.names[position])
        return entry is not None and entry.ttl_s > chain.rules.default.seconds

    def _store_prefixes(self, chain: Chain, now: float, hit: int, write: Write) -> None:
        names, ttl_s = chain.finest[0], chain.outline.ttl_s
        pushed_out_at = self._stored_tokens + chain.rules.capacity_tokens - chain.total
        pending = bisect_left(names, True, hit + 1, key=lambda name: not self._is_pending(name, now))
        for start, end in ((0, hit + 1), (hit + 1, pending), (pending, len(names))):
            if start < end:
                known = self._entries.get(names[end - 1]) if end <= pending else None
                entry = Entry(known.write if known else write, chain.total, ttl_s, now + ttl_s, pushed_out_at)
                self._entries.store(names[start:end], entry)

    def _is_pending(self, name: int, now: float) -> bool:
        entry = self._entries.get(name)
        return entry is not None and now < entry.write.readable_at

    def _store_breakpoints(self, chain: Chain, now: float, hit: int, writes: Markers, write: Write) -> None:
        pushed_out_at = self._stored_tokens + chain.rules.capacity_tokens
        for position, ttl_s in ({hit: 0.0, **writes} if hit >= 0 else writes).items():
            name = chain.names[position]
            old = self._entries.get(name)
            if old is None or old.expires_at < now:
                entry = Entry(write, chain.tokens[position], ttl_s, now + ttl_s, pushed_out_at)
            else:
                # Anthropic renews what it reads for the lifetime that was paid for, whatever is asked.
                if chain.rules.matching == "breakpoints":
                    ttl_s = old.ttl_s if position <= hit else max(ttl_s, old.ttl_s)
                expires_at = max(old.expires_at, now + (ttl_s or chain.rules.default.seconds))
                entry = Entry(old.write, old.tokens, max(ttl_s, old.ttl_s), expires_at, pushed_out_at)
                if position <= hit:
                    old.write.read_to = max(old.write.read_to, old.tokens)
            self._entries.store((name,), entry)


def breakpoints(chain: Chain, markers: Markers) -> Markers:
    """Where the provider would write: the markers that it honours and its own, if past the minimum."""
    outline, rules = chain.outline, chain.rules
    room = rules.max_markers - bool(outline.message_ends)
    writes = {at: markers[at] for at in sorted(markers)[-room:]} if room > 0 else {}
    for at in outline.message_ends[-1:]:
        writes[at] = max(outline.ttl_s, writes.get(at, 0))
    return {at: ttl_s for at, ttl_s in writes.items() if chain.tokens[at] >= rules.minimum_tokens}


def _last_long(chain: Chain, writes: Markers) -> int:
    default_s = chain.rules.default.seconds
    return max((at for at, ttl_s in writes.items() if ttl_s > default_s), default=-1)


def _lookups(chain: Chain, markers: Markers) -> Iterator[int]:
    """The positions at which the provider looks for an entry, longest first."""
    marked, lookback = sorted(markers), chain.rules.lookback
    if chain.rules.matching == "message-ends":
        ends = chain.outline.message_ends
        opening = [at for at in ends[:1] if at < chain.outline.segments.starts[2]]
        looked = {*marked[:_EARLIEST_LOOKUPS], *marked[-_LATEST_LOOKUPS:], *opening, *ends[-lookback - 1 :]}
        yield from sorted(looked, reverse=True)
        return
    for marker in reversed(marked):
        yield from reach(chain, marker)


def reach(chain: Chain, marker: int) -> Iterator[int]:
    """The positions that a marker checks, backward. A run of tool calls or results counts as one."""
    left, runs = chain.rules.lookback, chain.outline.runs
    for position in range(marker, -1, -1):
        if left <= 0:
            return
        yield position
        left -= not (position and runs[position] and runs[position] == runs[position - 1])
