"""Bills from the mock, which shares no code with the policy."""

from dataclasses import replace
from itertools import count

import pytest

from benchmarks import traffic
from benchmarks.mock.rig import direct, proxied
from benchmarks.spend import APIS, forecast, marked, prompt_of, well_marked
from benchmarks.traffic import Call, paced, request, text
from tests.proxy.support import conversation, prose, workloads

MARKER = {"cache_control": {"type": "ephemeral"}}
every_api = pytest.mark.parametrize("convert", APIS.values(), ids=APIS)


def floor(calls, convert=lambda body: body):
    return traffic.floor([prompt_of(convert(call.ideal or call.body)) for call in calls])


def plain(calls):
    return sum(prompt_of(call.body).tokens for call in calls)


async def cost(calls, convert=lambda body: body, **options):
    async with proxied(**options) as rig:
        spent = await rig.play(calls, convert)
    assert not rig.provider.refusals
    return spent


@every_api
@pytest.mark.parametrize("name", traffic.Workloads.NAMES)
async def test_each_workload_comes_close_to_its_floor_and_to_the_forecast(name, convert):
    calls = getattr(workloads(), name)()
    repair = calls[0].ideal is not None
    spent = await cost(calls, convert, repair=repair)
    assert (
        1
        <= round(spent / floor(calls, convert), 6)
        <= (1.05 if name in ("agent", "rag", "one_off") else 1.25)
    )
    assert forecast(calls, convert, "--repair" * repair) == pytest.approx(spent, rel=0.02)


@every_api
async def test_workloads_mixed_under_one_key_do_not_confuse_one_another(convert):
    made = workloads(1)
    calls = traffic.mixed(
        made.agent(6, True), made.rag(), made.one_off(), made.document(40, 3), made.fan_out(2)
    )
    assert await cost(calls, convert) <= 1.05 * floor(calls, convert)


async def test_bets_stop_when_reuse_does_and_resume_with_it():
    made = workloads()
    async with proxied() as rig:
        for _ in range(2):
            repeated = [each for call in made.one_off(30, (2000, 2000)) for each in (call.body, call.body)]
            await rig.play(paced(repeated))
            assert rig.provider.bills[-1].read > 0
            once = made.one_off(60, (2000, 2000))
            assert await rig.play(once) <= 1.05 * plain(once)


async def test_a_prefix_that_returns_only_after_every_lifetime_stops_being_written():
    calls = workloads().document(pause_s=86_400)
    assert await cost(calls) <= 1.05 * plain(calls)


async def test_without_hold_back_a_burst_pays_for_every_write():
    calls = workloads().fan_out(1, 10)
    async with proxied(hold_back_s=0) as rig:
        rig.burst_latency_s = 1.0
        assert await rig.play(calls) > 3 * await cost(calls)


def _mark_policy(body):
    return body | {"system": [text(body["system"]) | MARKER]}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", ["agent", "rag", "document"])
async def test_markers_that_are_well_placed_cost_no_more(name, api):
    convert = well_marked(name, api)
    calls = getattr(workloads(), name)()
    async with direct() as rig:
        assert await cost(calls, convert) <= 1.01 * await rig.play(calls, convert)


async def test_a_client_that_marks_too_little_is_helped():
    calls = workloads().agent(10)
    async with direct() as rig:
        assert await cost(calls, _mark_policy) <= 0.8 * await rig.play(calls, _mark_policy)


@every_api
async def test_a_turn_that_outruns_the_lookback_still_reads_the_one_before(convert):
    first, second = conversation([5])
    wide = [
        {"role": role, "content": [text(f"Line {n}")]} for n in range(30) for role in ("assistant", "user")
    ]
    third = Call(10, second.body | {"messages": second.body["messages"] + wide})
    async with proxied() as rig:
        await rig.play([first, second, third], convert)
    assert rig.provider.bills[2].read == rig.provider.bills[1].tokens


@pytest.mark.parametrize(("pause_s", "buys"), [(60, False), (1200, True), (7200, False)])
@pytest.mark.parametrize("shape", ["conversation", "document"])
async def test_the_hour_is_bought_only_where_pauses_justify_it(shape, pause_s, buys):
    calls = (
        conversation([pause_s] * 12) if shape == "conversation" else workloads().document(12, pause_s=pause_s)
    )
    async with proxied() as rig:
        await rig.play(calls)
    assert any(bill.written["1h"] for bill in rig.provider.bills) == buys
    assert bool(rig.provider.bills[5].read) == (pause_s < 3600)


async def test_occasional_pauses_cost_less_than_under_either_fixed_lifetime():
    calls = conversation(([20] * 9 + [900]) * 8, turn_tokens=400)
    later = [
        replace(call, time=call.time + 86_400) for call in conversation(([20] * 11 + [700]) * 6, 300, seed=1)
    ]
    spent = await cost(calls + later)
    for ttl in ("5m", "1h"):
        async with direct() as rig:
            assert spent < await rig.play(calls + later, marked(ttl))


async def test_one_tenants_traffic_does_not_change_anothers_markers():
    async with proxied() as rig:
        await rig.play(workloads().one_off(30, (3000, 3000)), key="noisy")
        for key, writes in (("noisy", False), ("quiet", True)):
            await rig.post(request(text(prose(3000))), key)
            assert bool(rig.provider.bills[-1].written["5m"]) == writes


@every_api
async def test_lost_bets_are_bounded_across_layouts_models_and_cache_keys(convert):
    serial = count()

    def vary(body):
        body, rank = convert(body), next(serial)
        own_key = {"prompt_cache_key": f"user-{rank}"} if body["model"].startswith("gpt") else {}
        return body | {"model": f"{body['model']}-{rank % 3}"} | own_key

    calls = workloads().unrelated(tokens=(3000, 3000))
    assert await cost(calls, vary) <= 1.05 * plain(calls)


async def test_lost_bets_leave_room_for_new_traffic():
    made = workloads()
    async with proxied() as rig:
        await rig.play(made.one_off())
        assert await rig.play(calls := made.agent()) <= 1.05 * floor(calls)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("chats", {"count": 3, "turns": (10, 10), "after": 60}),
        ("chats", {"count": 3, "turns": (10, 10), "before": 2000}),
        ("documents", {"uses": [10] * 3, "pages": 30, "tail": 3}),
        ("few_shot", {}),
    ],
)
async def test_markers_go_where_requests_branch(shape, options):
    calls = getattr(workloads(), shape)(**options)
    assert await cost(calls) <= 1.15 * floor(calls)


async def test_an_upstream_that_bills_writes_and_never_reads_is_left_alone():
    calls = workloads().document()
    async with proxied() as rig:
        for call in calls:
            rig.provider.entries.clear()
            await rig.wait(5)
            await rig.post(call.body)
        assert rig.provider.cost <= 1.05 * plain(calls)
        await rig.wait(600)
        await rig.play(calls[:2])
    assert rig.provider.bills[-1].read
