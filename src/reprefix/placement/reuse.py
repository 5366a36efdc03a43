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
_PAGE_RATIO = 4  # a document's pages are within this factor of its largest; questions are smaller
_UNDERCOUNT = 0.7  # our token counts are estimates, and a marker short of the minimum is harmless

Kind = Literal["tools", "system", "history", "bulk", "last page", "penultimate", "end", "new fork", "fork"]
Hope = Literal["all", "conversations", "none"]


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

    time: float
    length: int
    template: int  # names the shared prefix from which its conversation branched
    turn: int = 0
    past: Habit | None = None  # its conversation's pauses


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

    def see(self, chain: Chain, now: float, hope: Hope = "all") -> list[Stake]:
        """Learn from a request, and give its stakes, shortest first.

        Outside `hope`, new content counts as unlikely to return until some like it has.
        """
        known = bisect_left(chain.names, True, key=lambda name: self._visits.get(name) is None)
        forks = self._settle(chain, known, now)
        last = self._visits.get(chain.names[known - 1]) if known else None
        branch = _markable_before(chain, known)
        kinds: dict[int, Kind] = dict.fromkeys(forks[:1] + forks[-1:], "fork")
        if last is None:
            visit = _Visit(now, len(chain), 0)
        elif last.length == known < len(chain):
            visit = _next_visit(last, chain, now, is_turn=True)
        elif branch in forks or branch < 0:
            visit = _Visit(now, len(chain), chain.names[known - 1])
        else:
            visit = _next_visit(last, chain, now, is_turn=1 in chain.outline.replies[known:])
            kinds[branch] = "new fork"
        self._visits.store(chain.names, visit)

        shared = chain.tokens[known - 1] if known else 0
        is_warm = last is not None and now - last.time <= chain.rules.default.seconds
        # A bet weighs what it is of the request's cost, so that cheap bets may go on for longer.
        new = chain.total - shared * is_warm
        weight = new / (new + chain.rules.read * (chain.total - new) or 1)
        hopeful = hope == "all" or (hope == "conversations" and visit.turn > 0)
        stakes = []
        for at, kind in sorted((kinds | _cuts(chain, known)).items()):
            if chain.tokens[at] >= _UNDERCOUNT * chain.rules.minimum_tokens:
                is_fork = at < known
                habits = self._habits_of(chain, at, kind, visit, shared)
                odds = Odds.of(*habits, None if kind == "fork" else visit.past, hopeful or is_fork)
                stakes.append(Stake(at, kind, odds, proven=is_fork or visit.turn > 0))
                self._await(chain.names[at], _Point(is_fork, now, 1.0 if is_fork else weight, habits))
        return stakes

    def _settle(self, chain: Chain, known: int, now: float) -> list[int]:
        """Credit the prefixes that have now returned, and give the forks among them."""
        forks = []
        for position, point in enumerate(self._points.get_all(chain.names[:known])):
            if point:
                for habit in point.habits:
                    habit.see_again(point.weight, now - point.seen_at, chain.rules)
                point.habits = ()
                forks += [position] * point.is_fork
        return forks

    def _await(self, name: int, point: _Point) -> None:
        self._points.store((name,), point)
        for habit in point.habits:
            habit.see(point.weight)

    def _habits_of(
        self, chain: Chain, at: int, kind: Kind, visit: _Visit, shared: int
    ) -> tuple[Habit, Habit]:
        """A fork has a habit of its own. Other prefixes share one with those of like place and size."""
        family = (chain.scope, kind, 0 if kind == "fork" else visit.turn)
        shape = _magnitude(chain.tokens[at] - shared), _magnitude(chain.total - chain.tokens[at])
        own = chain.names[at] if kind == "fork" else (family, visit.template, shape)
        return self._habit(own), self._habit(family)

    def _habit(self, key: Hashable) -> Habit:
        habit = self._habits.get(key) or Habit()
        self._habits.store((key,), habit)
        return habit


def _next_visit(last: _Visit, chain: Chain, now: float, is_turn: bool) -> _Visit:
    past = last.past or Habit()
    past.see(0)
    past.see_again(0, now - last.time, chain.rules)
    return _Visit(now, len(chain), last.template, min(last.turn + 1, _TURNS - 1) if is_turn else 0, past)


def _cuts(chain: Chain, known: int) -> dict[int, Kind]:
    """The places in new content at which a later request is likely to branch off."""
    outline, length = chain.outline, len(chain)
    if known == length:
        return {}
    sizes = outline.segments.sizes[known:]
    largest = max(sizes)
    last_page = next(at for at in reversed(range(len(sizes))) if sizes[at] * _PAGE_RATIO >= largest)
    _, system_start, messages_start = outline.segments.starts
    # Where two coincide, the later name stands.
    ends: dict[Kind, int] = {
        "penultimate": length - 1,
        "last page": known + last_page + 1,
        "bulk": known + sizes.index(largest) + 1,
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
