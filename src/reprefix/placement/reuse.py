"""Remembers where requests end and branch, and says what each prefix of a new one is likely to be worth.

Evidence is gathered whether or not a prefix was written, so placement resumes when reuse does.

Invariant: a prefix is remembered at least as long as any that extends it.
"""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from reprefix.placement.habits import Habit, Odds
from reprefix.providers import Chain
from reprefix.providers.recent import Recent

MAX_PREFIXES = 120_000
_MAX_POINTS = 24_000
_MAX_HABITS = 8_000
_TURNS = 3  # a conversation's first and second turns often fare differently from the rest
_UNDERCOUNT = 0.7  # our token counts are estimates, and a marker short of the minimum is harmless

Kind = Literal["tools", "system", "history", "bulk", "penultimate", "end", "new fork", "fork"]


@dataclass(frozen=True, slots=True)
class Stake:
    """A prefix that may be worth an entry."""

    position: int
    kind: Kind
    odds: Odds
    proven: bool  # this request shows that such prefixes return: it shares or continues an earlier one


@dataclass(frozen=True, slots=True)
class _Visit:
    """The last request that passed through a prefix."""

    length: int
    template: int  # names the shared prefix from which its conversation branched
    turn: int


@dataclass(slots=True)
class _Point:
    """A prefix with a stake on it. `habits` wait for its return."""

    is_fork: bool
    seen_at: float
    weight: float
    habits: tuple[Habit, ...]


class Reuse:
    def __init__(self) -> None:
        self._visits: Recent[_Visit] = Recent(MAX_PREFIXES)
        self._points: Recent[_Point] = Recent(_MAX_POINTS)
        self._habits: Recent[Habit] = Recent(_MAX_HABITS)

    def see(self, chain: Chain, now: float, hopeful: bool = True) -> list[Stake]:
        """Learn from a request, and give its stakes, shortest first.

        Unless `hopeful`, new content counts as unlikely to return until some like it has.
        """
        names = chain.names
        known = bisect_left(names, True, key=lambda name: self._visits.get(name) is None)
        forks = self._settle(chain, known, now)
        last = self._visits.get(names[known - 1]) if known else None
        branch = _markable_before(chain, known)
        visit = _Visit(len(names), chain.root, 0)
        grows = last is not None and last.length == known < len(names)
        if last and branch in forks and not grows:
            visit = _Visit(len(names), names[branch], 0)
        elif last:
            answered = grows or 1 in chain.outline.replies[known:]
            visit = _Visit(len(names), last.template, min(last.turn + 1, _TURNS - 1) if answered else 0)
        self._visits.store(names, visit)

        kinds: dict[int, Kind] = dict.fromkeys(forks[:1] + forks[-1:], "fork")
        if branch >= 0 and not grows:
            kinds.setdefault(branch, "new fork")
        kinds |= _cuts(chain, known)
        least = _UNDERCOUNT * chain.rules.minimum_tokens
        return [
            self._stake(chain, at, kinds[at], known, visit, now, hopeful)
            for at in sorted(kinds)
            if chain.tokens[at] >= least
        ]

    def _settle(self, chain: Chain, known: int, now: float) -> list[int]:
        """Credit the prefixes that have now returned, and give the forks among them."""
        rules, forks = chain.rules, []
        longest = rules.longest.seconds / rules.default.seconds
        for position, point in enumerate(map(self._points.get, chain.names[:known])):
            if point:
                for habit in point.habits:
                    habit.see_again(point.weight, (now - point.seen_at) / rules.default.seconds, longest)
                point.habits = ()
                forks += [position] * point.is_fork
        return forks

    def _stake(
        self, chain: Chain, at: int, kind: Kind, known: int, visit: _Visit, now: float, hopeful: bool
    ) -> Stake:
        name, is_fork = chain.names[at], at < known
        shared = chain.tokens[known - 1] if known else 0
        family_key = (chain.root, kind, 0 if is_fork else visit.turn)
        shape = _magnitude(chain.tokens[at] - shared), _magnitude(chain.total - chain.tokens[at])
        family = self._habit(family_key)
        habit = self._habit(name if kind == "fork" else (family_key, visit.template, shape))
        odds = Odds.of(habit, family, hopeful or is_fork)
        # A bet weighs what the new content is of the request's cost, so cheap bets may go on for longer.
        new = chain.total - shared
        weight = 1.0 if is_fork else new / (new + chain.rules.read * shared or 1)
        habit.see(weight)
        family.see(weight)
        self._points.store((name,), _Point(is_fork, now, weight, (habit, family)))
        return Stake(at, kind, odds, proven=is_fork or visit.turn > 0)

    def _habit(self, key: Hashable) -> Habit:
        habit = self._habits.get(key) or Habit()
        self._habits.store((key,), habit)
        return habit


def _cuts(chain: Chain, known: int) -> dict[int, Kind]:
    """The places in new content at which a later request is likely to branch off."""
    outline, length = chain.outline, len(chain)
    if known == length:
        return {}
    sizes = outline.segments.sizes[known:]
    _, system_start, messages_start = outline.segments.starts
    # Where two coincide, the later name stands.
    ends: dict[Kind, int] = {
        "penultimate": length - 1,
        "bulk": known + sizes.index(max(sizes)) + 1,
        "history": outline.replies.rfind(1) + 1,
        "tools": system_start,
        "system": messages_start,
    }
    cuts = {_markable_before(chain, end): kind for kind, end in ends.items()}
    cuts[max((_markable_before(chain, length), *outline.message_ends[-1:]))] = "end"
    return {at: kind for at, kind in cuts.items() if at >= known}


def _markable_before(chain: Chain, end: int) -> int:
    return chain.outline.markable.rfind(1, 0, end)


def _magnitude(tokens: int) -> int:
    """Sizes within a factor of four are alike, and so are all small ones."""
    return (max(0, tokens) >> 8).bit_length() + 1 >> 1
