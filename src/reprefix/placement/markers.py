"""Chooses how far a request writes, for how long, and where its few markers go. Costs are in plain tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprefix.placement.reuse import Stake
from reprefix.providers import Cache, Chain, Lifetime
from reprefix.providers.cache import reach

# The chance of a branch at a stake, beyond what its odds show. They cannot show it where the end returns too.
_BRANCHING = {"fork": 0.3, "system": 0.3}
_ANY_BRANCHING = 0.1


@dataclass(frozen=True, slots=True)
class Terms:
    """What the client has settled already."""

    fixed: Mapping[int, float]  # its markers, and the provider's own one if that must stay
    room: int  # how many more the provider takes
    longest: Lifetime  # that this API sells


@dataclass(frozen=True, slots=True)
class Choice:
    added: Mapping[int, Lifetime]
    automatic: bool  # whether the marker that OpenAI places by itself stays on


class Chooser:
    """The decision for one request. Positions are -1 where there is none."""

    def __init__(self, chain: Chain, stakes: Sequence[Stake], terms: Terms, hit: int, long_hit: int) -> None:
        self._chain, self._stakes, self._terms = chain, stakes, terms
        self._rules = rules = chain.rules
        self._rebills = rules.matching == "message-ends"
        self._hit, self._long_hit = hit, long_hit
        self._covered = max((self._hit, *terms.fixed))
        self._fixed_long = max((at for at, s in terms.fixed.items() if s > rules.default.seconds), default=-1)
        # Anthropic refuses a long marker after a short one.
        shorts = [at for at, seconds in terms.fixed.items() if seconds <= rules.default.seconds]
        self._long_limit = len(chain) if self._rebills else min(shorts, default=len(chain))
        if terms.longest == rules.default:
            self._long_limit = 0

    def choose(self) -> Choice:
        end, long_end = self._best_ends()
        chain, terms = self._chain, self._terms
        own = chain.outline.message_ends[-1:]
        unmarkable_hit = self._hit >= 0 and not chain.outline.markable[self._hit]
        automatic = any(at == end or at in terms.fixed or unmarkable_hit for at in own)
        placed = {*terms.fixed, *(own if automatic else ())}
        wanted = [at for at in (end, long_end) if at >= 0]
        if not self._finds_hit({*placed, *wanted}, automatic):
            wanted.insert(0, self._hit)
        wanted.append(self._long_hit)
        wanted += self._spares({*placed, *wanted}, max(end, self._covered))
        if long_end in own and long_end not in terms.fixed:
            placed.discard(long_end)
        free = [
            at for at in dict.fromkeys(wanted) if at >= 0 and chain.outline.markable[at] and at not in placed
        ]
        long_to = max(long_end, self._long_hit, self._fixed_long)
        return Choice(
            {
                at: terms.longest if at <= long_to and at < self._long_limit else self._rules.default
                for at in free[: max(0, terms.room - automatic)]
            },
            automatic,
        )

    def _best_ends(self) -> tuple[int, int]:
        """How far to write, and how far for the longer lifetime, for the greatest expected saving."""
        saved = self._savings()
        end = max(saved, key=saved.__getitem__)
        options = {(end, -1): saved[end]}
        for stake in self._stakes:
            at = stake.position
            if max(self._hit, self._fixed_long) < at < self._long_limit and at not in self._chain.markers:
                further = (
                    end if at <= self._covered else max((p for p in saved if p >= at), key=saved.__getitem__)
                )
                options[further, at] = saved[further] + self._longer_saving(stake, max(end, self._covered))
        return max(options, key=options.__getitem__)

    def _savings(self) -> dict[int, float]:
        """The expected saving from writing up to each stake, for the default lifetime."""
        write, read = self._rules.default.write, self._rules.read
        stakes = [stake for stake in self._stakes if stake.position > self._covered]
        chances = [stake.odds.soon(self._rules) for stake in stakes]
        saved, total, start, ceiling = {-1: 0.0}, 0.0, self._covered, 1.0
        for index, stake in enumerate(stakes):
            # A prefix returns whenever a longer one does. Where the odds disagree, a fork's own record wins.
            ceiling = min(ceiling, chances[index] if stake.kind == "fork" else max(chances[index:]))
            total += self._between(start, stake.position) * (ceiling * (write - read) - (write - 1))
            saved[start := stake.position] = total
        return saved

    def _longer_saving(self, stake: Stake, written_to: int) -> float:
        """What the longer lifetime, up to this stake, is expected to save beyond its premium."""
        rules, long, last = self._rules, self._terms.longest, self._stakes[-1]
        paid_from = max(self._hit, self._fixed_long)
        bought = self._between(paid_from, stake.position)
        exposed = self._between(max(self._long_hit, self._fixed_long), stake.position)
        cost = bought * (long.write - rules.default.write)
        is_conversation = last.position <= written_to and (last.proven or not stake.proven)
        if is_conversation and not self._rebills:
            # Any later turn can protect the whole conversation for the premium on its own few tokens. As with
            # restocking, the time to buy is when the risk run since the last purchase comes to the price.
            turns = max(1.0, exposed / (2 * bought or 1))
            return turns * stake.odds.late_next(rules) * exposed * (rules.default.write - rules.read) - cost
        if self._rebills:
            cost += self._between(self._long_hit, paid_from) * (long.write - rules.read)
        # Each read renews the entry, so what counts is whether its reads end in a pause or for good.
        return stake.odds.late_after_lapse(rules) * exposed * (long.write - rules.read) - cost

    def _finds_hit(self, markers: set[int], automatic: bool) -> bool:
        if self._hit < 0 or self._hit in markers:
            return True
        if self._rebills:
            return automatic and self._hit in self._chain.outline.message_ends[-self._rules.lookback :]
        return any(self._hit in reach(self._chain, at) for at in markers if at > self._hit)

    def _spares(self, marked: set[int], end: int) -> list[int]:
        """The other stakes up to `end`, best first. A marker short of the last one costs nothing.

        It serves the requests that branch off between it and the next.
        """
        stakes = [stake for stake in self._stakes if stake.position <= end]
        further = [*(stake.odds.reuse for stake in stakes[1:]), 0.0]
        branching = {
            stake.position: max(0.0, stake.odds.reuse - after) + _BRANCHING.get(stake.kind, _ANY_BRANCHING)
            for stake, after in zip(stakes, further, strict=False)
        }

        def gain(at: int) -> float:
            before = max((each for each in marked if each < at), default=-1)
            after = min((each for each in marked if each > at), default=end + 1)
            served = sum(chance for position, chance in branching.items() if at <= position < after)
            return served * self._between(before, at)

        spares: list[int] = []
        while len(spares) < self._terms.room and (left := branching.keys() - marked):
            spares.append(max(left, key=gain))
            marked = marked | {spares[-1]}
        return spares

    def _between(self, start: int, end: int) -> int:
        tokens = self._chain.tokens
        return (tokens[end] if end >= 0 else 0) - (tokens[start] if start >= 0 else 0)


def longest_lasting(chain: Chain, cache: Cache, now: float) -> int:
    """The last position with a live entry of the longer lifetime."""
    default_s, entries = chain.rules.default.seconds, enumerate(cache.entries(chain))
    return max((at for at, e in entries if e and e.ttl_s > default_s and e.expires_at >= now), default=-1)
