"""How often, and after what pause, one kind of prefix comes back."""

from bisect import bisect_left
from dataclasses import dataclass, field
from operator import add

from reprefix.providers import Rules

PAUSE_EDGES = (1, 2, 3, 4, 6, 8, 12, 24, 48, 96)
"""The upper edges of the histogram of pauses, in default lifetimes."""

# Each unread write shrinks the belief in reuse by this factor. At a premium of a quarter, eight whole prompts
# written in vain end the betting, which is 3.3% of sixty requests.
_PATIENCE = 0.81
_PAUSES_KEPT = 1024  # long pauses are rare, so their histogram has a far longer memory
_FAMILY_CASES = 64  # the most that a family's pauses count beside a member's own


@dataclass(slots=True)
class Habit:
    """A prefix counts as lost from the moment that it is seen, until it comes back."""

    reused: float = 0.0  # a moving average
    untested: float = 1.0  # the weight in that average that no prefix has yet taken
    seen: float = 0.0
    returned: list[float] = field(default_factory=lambda: [0.0] * len(PAUSE_EDGES))

    def see(self, weight: float) -> None:
        self.reused *= _PATIENCE**weight
        self.untested *= _PATIENCE**weight
        self.seen += 1
        if self.seen > _PAUSES_KEPT:
            self.seen /= 2
            self.returned = [count / 2 for count in self.returned]

    def see_again(self, weight: float, pause_s: float, rules: Rules) -> None:
        if pause_s <= rules.longest.seconds:
            self.reused = min(1 - self.untested, self.reused + 1 - _PATIENCE**weight)
        if (bucket := _bucket(pause_s, rules)) < len(PAUSE_EDGES):
            self.returned[bucket] += 1


@dataclass(frozen=True, slots=True)
class Odds:
    """What to expect of one prefix."""

    reuse: float  # the chance that it returns within the longest lifetime
    seen: float
    returned: tuple[float, ...]

    @classmethod
    def of(cls, habit: Habit, family: Habit, past: Habit | None, hopeful: bool) -> "Odds":
        """The family fills in for a habit's missing evidence. Where both lack it, hope does, or nothing.

        `past` holds the pauses that this very prefix, or its conversation, has made so far.
        """
        reuse = habit.reused + min(habit.untested, family.reused + family.untested * hopeful)
        share = min(1.0, _FAMILY_CASES / (family.seen or 1))
        returned = tuple(own + share * kin for own, kin in zip(habit.returned, family.returned, strict=True))
        seen = habit.seen + share * family.seen
        if past:
            seen, returned = seen + past.seen, tuple(map(add, returned, past.returned))
        return cls(reuse, max(seen, sum(returned)), returned)

    def soon(self, rules: Rules) -> float:
        """The chance that it returns within the default lifetime."""
        return self.reuse * (self.returned[0] + 1) / (self.returned[0] + self._late(rules) + 1)

    def late_next(self, rules: Rules) -> float:
        """The chance that its very next return is a late one."""
        return self._late(rules) / (self.seen + 1)

    def late_after_lapse(self, rules: Rules) -> float:
        """The chance of a late return, given that the default lifetime has run out."""
        return self._late(rules) / (self.seen - self.returned[0] + 1)

    def _late(self, rules: Rules) -> float:
        """How many returns came too late for the default lifetime and in time for the longest."""
        return sum(self.returned[1 : _bucket(rules.longest.seconds, rules) + 1])


def _bucket(pause_s: float, rules: Rules) -> int:
    return bisect_left(PAUSE_EDGES, pause_s / rules.default.seconds)
