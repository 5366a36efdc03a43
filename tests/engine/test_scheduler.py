import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.job import Lease
from reprefix.engine.scheduler import MAX_OVERTAKES
from tests.engine.bookkeeping import Books

runs = st.tuples(
    st.integers(0, 1), st.sampled_from([1, 2, 30, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1])
)
prompts = st.lists(runs, min_size=1, max_size=4).map(
    lambda runs: [t for t, count in runs for _ in range(count)]
)


class EveryPageIsAccountedFor(RuleBasedStateMachine):
    """Each step also checks that every request reads the KV of its own tokens and tenant."""

    def __init__(self):
        super().__init__()
        self.books = Books(pages=6)

    @rule(tokens=prompts, tenant=st.sampled_from("ab"), output=st.sampled_from([1, 3, 70]))
    def admit(self, tokens, tenant, output):
        self.books.add(tokens, tenant, output)

    @rule(count=st.sampled_from([1, 2, 40]))
    def step(self, count):
        for _ in range(count):
            self.books.step()

    @precondition(lambda self: self.books.left)
    @rule(index=st.integers(0, 100))
    def abort(self, index):
        self.books.remove(list(self.books.left)[index % len(self.books.left)])

    @rule(tokens=st.integers(1, 200))
    def evict(self, tokens):
        self.books.cache.evict(tokens)

    @precondition(lambda self: self.books.answered)
    @rule(tokens=st.integers(1, 200), ttl_s=st.sampled_from([1, 100]))
    def lease(self, tokens, ttl_s):
        request = self.books.answered[-1]
        cached = self.books.cache.reusable(request.namespace, request.tokens)
        self.books.leases.grant(request.namespace, request.tokens, Lease(min(tokens, cached), ttl_s))

    @rule()
    def rest(self):
        self.books.cache.touch_ahead(2)

    @rule()
    def wait(self):
        self.books.now += 2

    def teardown(self):
        self.books.drain()
        self.books.now += 1000
        self.books.leases.expire()
        self.books.cache.evict(10**6)
        assert self.books.cache.pool.free == 6


TestPages = EveryPageIsAccountedFor.TestCase
TestPages.settings = settings(max_examples=60, stateful_step_count=40)


def test_sixteen_cold_requests_compute_their_prefix_once():
    books = Books(pages=64)
    requests = [books.add([7] * 500 + [100 + index] * 10) for index in range(16)]
    books.drain()
    assert books.computed == 500 + 16 * 10
    assert [request.reused for request in requests] == [0] + [500] * 15


def test_requests_in_flight_share_pages():
    books = Books(pages=30)
    for index in range(8):
        books.add([7] * 640 + [100 + index], output=30)
    for _ in range(10):
        books.step()
    assert len(books.scheduler.running) == 8
    assert books.cache.pool.free == 30 - 10 - 8


def test_a_whole_hit_leaves_one_token_to_compute():
    books = Books(pages=8)
    books.run(range(100))
    assert books.run(range(100)).reused == 99


def test_a_reply_is_reused_by_the_next_turn():
    books = Books(pages=8)
    first = books.run(range(100), output=20)
    assert books.run([*first.tokens, 5, 5]).reused == 119


def test_tenants_share_nothing():
    books = Books(pages=8)
    books.run(range(100), "a")
    assert books.run(range(100), "b").reused == 0


def test_the_least_recently_used_prefix_goes_first():
    books = Books(pages=6)
    for token in (1, 2, 1, 3):
        books.run([token] * 128 + [0])
    assert books.run([1] * 128 + [0]).reused == 128
    assert books.run([2] * 128 + [0]).reused == 0


def test_the_longest_match_goes_first_but_overtaking_is_bounded():
    books = Books(pages=400, step_tokens=20)
    books.run([7] * 100)
    cold = books.add([8] * 20)
    for index in range(100):
        books.add([7] * 100 + [100 + index] * 20)
    books.drain()
    assert books.answered.index(cold) == 1 + MAX_OVERTAKES


@pytest.mark.parametrize("pages", [3, 4, 7])
def test_under_pressure_requests_are_preempted_and_all_end(pages):
    books = Books(pages)
    requests = [books.add([index] * 60, output=130) for index in range(4)]
    books.drain()
    assert books.scheduler.preemptions
    assert [len(request.tokens) for request in requests] == [190] * 4
