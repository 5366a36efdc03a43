"""Decides which tokens each step computes. Prefill and decode are both just tokens that have no KV yet.

Invariants:
- A request has a holding exactly while it runs, and has a token left to compute when a step is planned.
- The oldest running request is preempted only when it is alone, so some request always advances.
"""

from dataclasses import dataclass
from itertools import islice

from reprefix.engine.batching import Span
from reprefix.engine.cache import Holding, Namespace, PagedCache
from reprefix.engine.leases import Leases
from reprefix.prefix import common_length

MAX_RUNNING = 256
MAX_OVERTAKES = 32  # later arrivals that may start before a waiting request
_CANDIDATES = 128  # how far into the queue a step looks
_WORTH_WAITING_TOKENS = 8  # a shorter common start is cheaper to compute again than to wait a step for


@dataclass(eq=False, slots=True)
class Request:
    namespace: Namespace
    tokens: list[int]  # the prompt, then what was generated
    holding: Holding | None = None
    reused: int | None = None  # tokens that were cached when it first ran
    overtaken: int = 0

    @property
    def computed(self) -> int:
        return self.holding.computed if self.holding else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


Plan = list[tuple[Request, Span]]


class Scheduler:
    def __init__(self, cache: PagedCache, leases: Leases, step_tokens: int) -> None:
        self.waiting: list[Request] = []  # by arrival
        self.running: list[Request] = []  # by admission
        self.preemptions = 0
        self._cache = cache
        self._leases = leases
        self._step_tokens = step_tokens

    def add(self, request: Request) -> None:
        """Queue a request whose tokens fit in an empty cache."""
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.holding:
            self.running.remove(request)
            self._cache.close(request.holding, request.tokens)
            request.holding = None
        else:
            self.waiting.remove(request)

    def plan(self) -> Plan:
        """The next step's spans, ordered so that those with one adapter or common pages are neighbours."""
        self._grow_tables()
        self._admit()
        plan, budget = [], self._step_tokens
        for request in sorted(self.running, key=lambda request: request.uncomputed > 1):
            if count := min(request.uncomputed, budget):
                plan.append((request, _span(request, count)))
                budget -= count
        return sorted(plan, key=lambda entry: (entry[1].adapter or "", tuple(entry[1].table)))

    def advance(self, plan: Plan) -> None:
        """Record that the plan was computed. Prompts become reusable now, and replies when they end."""
        for request, span in plan:
            assert request.holding
            request.holding.computed = span.end
            if len(span.tokens) > 1:
                self._cache.publish(request.holding, request.tokens)

    def check(self) -> None:
        assert not any(request.holding for request in self.waiting)
        assert all(request.holding for request in self.running)
        self._cache.check(request.holding for request in self.running if request.holding)
        self._leases.check()

    def _grow_tables(self) -> None:
        for request in list(self.running):
            while request.holding and not self._cache.extend(request.holding, len(request.tokens)):
                self._preempt(self.running[-1])

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        request.overtaken = MAX_OVERTAKES
        self.waiting.insert(0, request)
        self.preemptions += 1

    def _admit(self) -> None:
        budget = self._step_tokens - sum(request.uncomputed for request in self.running)
        if budget <= 0 or len(self.running) >= MAX_RUNNING:
            return
        matched = {
            request: self._cache.reusable(request.namespace, request.tokens)
            for request in islice(self.waiting, _CANDIDATES)
        }
        while matched and budget > 0 and len(self.running) < MAX_RUNNING:
            overdue = next((request for request in matched if request.overtaken >= MAX_OVERTAKES), None)
            request = overdue or max(matched, key=matched.__getitem__)
            if self._has_leader(request, matched.pop(request)):
                continue
            if not self._start(request):
                return
            budget -= request.uncomputed

    def _has_leader(self, request: Request, matched: int) -> bool:
        """Whether a running request is about to compute what this one would."""
        needed = matched + _WORTH_WAITING_TOKENS
        return needed < len(request.tokens) and any(
            other.uncomputed > 1
            and other.namespace == request.namespace
            and common_length(other.tokens, request.tokens) >= needed
            for other in self.running
        )

    def _start(self, request: Request) -> bool:
        # A spare page for each running request keeps the newcomer from being preempted at once.
        while not (holding := self._cache.open(request.namespace, request.tokens, spare=len(self.running))):
            if self.running:
                return False
            if not self._cache.evict(len(self._cache.tree)):
                self._leases.surrender(request.namespace.tenant)
        place = self.waiting.index(request)
        for earlier in self.waiting[:place]:
            earlier.overtaken += 1
        self.running.append(self.waiting.pop(place))
        request.holding = holding
        if request.reused is None:
            request.reused = holding.computed
        return True


def _span(request: Request, count: int) -> Span:
    assert request.holding
    start = request.computed
    tokens = request.tokens[start : start + count]
    return Span(tokens, start, request.holding.table, count == request.uncomputed, request.namespace.adapter)
