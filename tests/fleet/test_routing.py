from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import routing
from reprefix.dispatch.health import Health
from reprefix.dispatch.routing import Router, Trail
from reprefix.formats import FORMATS
from tests.fleet.rig import chat

IDLE = dict.fromkeys("abcd", 0)
HOUR_S = 3600


def trail(*args):
    return Trail.of(b"", FORMATS["chat"].parse(chat(*args)).segments)


def send(router, prompt, now=1.0, loads=IDLE, lifetime_s=HOUR_S):
    name = router.choose(prompt, loads, now)
    router.record(name, prompt, now, lifetime_s)
    return name


def test_cold_requests_spread_and_return_to_their_replica():
    router = Router(IDLE)
    homes = [send(router, trail(topic)) for topic in range(10, 50)]
    assert set(Counter(homes).values()) == {10}
    assert [send(router, trail(topic, "Another question")) for topic in range(10, 50)] == homes


def test_a_long_conversation_never_moves_on_an_idle_fleet():
    router = Router(IDLE)
    assert (
        len({send(router, trail("cats", *["Go on. " * 30] * turn), now=turn) for turn in range(1, 300, 2)})
        == 1
    )


def test_a_prefix_inside_one_message_counts():
    router = Router(IDLE)
    asked = [(text * 300 + question) for question in ("Why?", "How?") for text in ("one ", "two ", "six ")]
    homes = [send(router, trail("documents", message), loads=IDLE) for message in asked]
    assert homes[3:] == homes[:3]
    assert router.warmest(trail("documents", asked[0] + " And more."), 1.0) == homes[0]


def test_a_hot_prefix_is_copied_and_a_quiet_one_is_not():
    for gap_s, holders in ((0.1, 4), (200, 1)):
        router = Router(IDLE)
        assert len({send(router, trail("cats", f"Why {n}?"), now=n * gap_s) for n in range(1000)}) == holders


def test_an_overloaded_replica_is_passed_over_however_warm():
    router, prompt = Router(IDLE), trail("cats", "Long. " * 100_000)
    home = send(router, prompt)
    assert router.choose(prompt, IDLE | {home: 8}, 1.0) == home
    assert router.choose(prompt, IDLE | {home: 9}, 1.0) != home


def test_affinity_lasts_as_long_as_the_longest_entry():
    router, prompt = Router(IDLE), trail("cats")
    home = send(router, prompt)
    send(router, prompt, now=2.0, lifetime_s=300)
    assert [router.warmest(prompt, now) for now in (HOUR_S, HOUR_S + 2)] == [home, None]


@pytest.mark.parametrize("why", ["was away", "is slow"])
def test_a_replica_with_little_work_does_not_draw_warm_conversations(why):
    router, three = Router(IDLE), dict.fromkeys("abc", 0)
    homes = [send(router, trail(topic), loads=three) for topic in range(100, 400)]
    if why == "was away":
        router.readmit("d", three, 1.0)
    loads = IDLE | {"d": int(why == "is slow")}
    assert [router.choose(trail(topic), loads, 1.0) for topic in range(100, 400)] == homes


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.sampled_from(["eject", "answered", "probed"]), st.booleans())
    )
)
def test_the_last_replica_is_never_ejected(events):
    health = Health("abc")
    for name, event, well in events:
        health.eject(name) if event == "eject" else getattr(health, event)(name, well=well)
        assert health.admitted


def test_ejection_and_readmission_take_runs():
    health = Health("ab")
    for well in (False, False, True, False, False):
        health.answered("a", well=well)
    assert health.admitted == ["a", "b"]
    health.answered("a", well=False)
    assert [health.probed("a", well=well) for well in (True, False, True, True)] == [
        False,
        False,
        False,
        True,
    ]


async def near_one_pooled_cache(arrivals, capacity):
    hit_rate, *loads = await routing.simulate(arrivals, capacity, routing.ours())
    assert hit_rate >= 0.95 * routing.pooled(arrivals, capacity)
    assert max(loads) <= 1.25


async def test_conversations_on_one_system_prompt():
    def record(number):
        turns = [f"Turn {turn} of {number}. " * (10 + number % 30) for turn in range(10 + number % 17)]
        return {"tools": [], "messages": chat("airlines", *turns)["messages"]}

    await near_one_pooled_cache(routing.conversations(map(record, range(150))), 32_000)


@pytest.mark.parametrize("trace", routing.TRACES)
async def test_public_traces(shared, trace):
    load, capacity = routing.TRACES[trace]
    await near_one_pooled_cache(load(shared / "data"), capacity)
