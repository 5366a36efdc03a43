import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.passages import measure
from reprefix import Prompt
from reprefix.prompt import PassageOrder


def test_the_default_order_ignores_the_retrievers():
    def rendered(passages, **options):
        return Prompt(**options).user("Why?", passages=passages).openai_chat("m")

    assert rendered(["b", "a", "b"]) == rendered(["a", "b"]) != rendered(["b", "a"], passage_order="given")


def test_the_longest_run_sent_before_beats_the_most_popular_passage():
    order, long = PassageOrder(), "long " * 100
    order.arrange([long])
    for _ in range(3):
        order.arrange(["popular"])
    assert order.arrange(["new", "popular", long]) == ([long, "popular", "new"], 1)
    assert order.arrange(["new", "popular", long], behind="other instructions") == (
        ["popular", long, "new"],
        0,
    )


@given(st.lists(st.lists(st.sampled_from("abcdefg")), max_size=20))
def test_no_passage_is_lost_and_a_repeated_set_is_shared_whole(requests):
    order = PassageOrder()
    for passages in requests:
        assert sorted(order.arrange(passages)[0]) == sorted(set(passages))
        assert order.arrange(passages[::-1])[1] == len(set(passages))


def test_memory_is_bounded():
    order = PassageOrder(capacity=100)
    tracemalloc.start()
    for n in range(3000):
        order.arrange([f"{n} {part}" for part in "abc"])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 300_000


def test_reuse_on_ragpulse(shared):
    assert measure(shared / "data")["PassageOrder"] >= 0.42
