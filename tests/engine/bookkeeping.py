"""The scheduler and cache without a model: a slot's "KV" is a hash of the namespace and its prefix."""

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cache import Namespace, PagedCache
from reprefix.engine.leases import Leases
from reprefix.engine.scheduler import Request, Scheduler


class Books:
    def __init__(self, pages, step_tokens=100):
        self.now = 0.0
        self.slots = {}
        self.computed = 0
        self.cache = PagedCache(pages, self)
        self.leases = Leases(self.cache, lambda: self.now)
        self.scheduler = Scheduler(self.cache, self.leases, step_tokens)
        self.left = {}  # tokens that each request has yet to generate
        self.answered = []  # requests, as their prompts were completed

    def clear_page(self, page):
        self.slots[page] = [None] * PAGE_TOKENS

    def copy_page(self, source, target):
        self.slots[target] = list(self.slots[source])

    def add(self, tokens, tenant="", output=1):
        request = Request(Namespace(tenant), list(tokens))
        self.left[request] = output
        self.scheduler.add(request)
        return request

    def remove(self, request):
        self.scheduler.remove(request)
        del self.left[request]

    def step(self):
        self.leases.expire()
        plan = self.scheduler.plan()
        assert bool(plan) == bool(self.left)
        for request, span in plan:
            self._compute(request, span)
        self.scheduler.advance(plan)
        for request in [request for request, span in plan if span.sampled]:
            if request not in self.answered:
                self.answered.append(request)
            request.tokens.append(len(request.tokens) % 2)
            self.left[request] -= 1
            if not self.left[request]:
                self.remove(request)
        self.scheduler.check()

    def drain(self):
        for _ in range(10_000):
            if not self.left:
                return
            self.step()
        raise AssertionError("the requests never ended")

    def run(self, tokens, tenant="", output=1):
        request = self.add(tokens, tenant, output)
        self.drain()
        return request

    def _compute(self, request, span):
        state = request.namespace
        for position, token in enumerate(request.tokens[: span.end]):
            state = hash((state, token))
            page = self.slots[span.table[position // PAGE_TOKENS]]
            if position >= span.start:
                page[position % PAGE_TOKENS] = state
            assert page[position % PAGE_TOKENS] == state
        self.computed += len(span.tokens)
