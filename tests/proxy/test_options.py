"""`--repair`, `--keep-warm`, cache keys and the accounts, against the mock."""

import json
from collections import Counter
from contextlib import closing

import pytest
from aiohttp import web

from benchmarks.mock import anthropic
from benchmarks.mock.ledger import Bill
from benchmarks.mock.rig import proxied
from benchmarks.mock.server import Clock
from benchmarks.spend import APIS, forecast
from benchmarks.traffic import GPT, as_chat, request, text
from reprefix.logs.record import Log
from reprefix.placement.budget import DailyBudget
from tests.proxy.support import ask, conversation, metric, prose, scripted, workloads

INPUT_USD = 3e-6


def tool(name, properties=("reason", "answer")):
    return {"name": name, "input_schema": {"properties": {each: {"type": "string"} for each in properties}}}


async def repaired(*bodies, keys="aaaa", repair=True):
    async with scripted(repair=repair) as rig:
        for body, key in zip(bodies, keys, strict=False):
            await rig.send(body, key=key)
    return [seen.body for seen in rig.seen]


async def test_tools_and_keys_return_to_the_order_first_seen_which_is_not_sorted():
    first = [tool("zebra"), tool("apple")]
    later = [tool("apple", ("answer", "reason")), dict(reversed(tool("zebra").items()))]
    sent = await repaired(*(request(text("Hi"), tools=tools) for tools in (first, later)))
    assert [json.dumps(body["tools"]) for body in sent] == [json.dumps(first)] * 2


@pytest.mark.parametrize("options", [{"keys": "ab"}, {"repair": False}], ids=["another tenant", "by default"])
async def test_nothing_is_reordered_for(options):
    orders = [tool("zebra"), tool("apple")], [tool("apple"), tool("zebra")]
    sent = await repaired(*(request(text("Hi"), tools=tools) for tools in orders), **options)
    assert sent[1]["tools"] == orders[1]


async def test_a_split_keeps_the_text_and_leaves_the_clients_marker_at_its_end():
    systems = [f"{prose(2000)}\r\nÜber 😀 15:0{minute}  " for minute in range(3)]
    marker = {"cache_control": {"type": "ephemeral"}}
    sent = await repaired(*(request(text("Hi"), system=[text(each) | marker]) for each in systems))
    assert ["".join(block["text"] for block in body["system"]) for body in sent] == systems
    assert [["cache_control" in block for block in body["system"]] for body in sent[1:]] == [[True, True]] * 2


THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "adaptive"}},
        {"model": "claude-fable-5-1"},
        {"messages": [*request(text("Hi"))["messages"], THOUGHT]},
    ],
)
async def test_a_conversation_that_may_think_is_never_repaired(fields):
    orders = [tool("zebra"), tool("apple")], [tool("apple"), tool("zebra")]
    sent = await repaired(*(request(text("Hi"), tools=tools) | fields for tools in orders))
    assert sent[1]["tools"] == orders[1]


async def test_a_hot_key_is_spread_and_a_conversation_keeps_its_own():
    talk = [as_chat(call.body) | {"model": "gpt-4.1"} for call in conversation([1, 1])]
    crowd = [as_chat(ask(f"{n}?")) | {"model": "gpt-4.1"} for n in range(60)]
    async with scripted() as rig:
        for body in (
            talk[0],
            *crowd[:30],
            talk[1],
            *crowd[30:],
            talk[2],
            crowd[0] | {"prompt_cache_key": "mine"},
        ):
            await rig.send(body, "/v1/chat/completions")
    *keys, mine = (seen.body["prompt_cache_key"] for seen in rig.seen)
    assert keys[0] == keys[31] == keys[62] and mine == "mine"
    assert max(Counter(keys).values()) <= 15 and len(set(keys)) <= 7


def chat_with_breaks(pause_s=420):
    return conversation(([20] * 4 + [pause_s]) * 2)


@pytest.mark.parametrize(
    ("api", "pause_s"), [("Anthropic", 420), ("GPT-5.6 Chat", 2500), ("GPT-5.6 Responses", 2500)]
)
async def test_pings_bridge_a_pause_and_are_forecast(api, pause_s):
    calls = chat_with_breaks(pause_s)[:7]
    async with proxied() as cold, proxied(keep_warm_usd_per_day=1) as warm:
        spent = await warm.play(calls, APIS[api])
        assert spent < 0.8 * await cold.play(calls, APIS[api])
    assert metric(warm.proxy, "pings_total", outcome="read") == 1 and not warm.provider.refusals
    assert forecast(calls, APIS[api], "--keep-warm") == pytest.approx(spent, rel=0.02)


async def test_pings_end_when_a_return_is_unlikely_and_never_start_for_one_offs():
    async with proxied(keep_warm_usd_per_day=100) as rig:
        await rig.play(workloads().one_off(5))
        await rig.wait(86_400)
        assert len(rig.provider.bills) == 5
        await rig.play(conversation([20] * 3))
        await rig.wait(86_400)
    assert 1 <= metric(rig.proxy, "pings_total", outcome="read") <= 6
    assert len(rig.proxy.keep_warm.schedule) == 0


async def test_the_first_ping_that_writes_is_the_last():
    async with proxied(keep_warm_usd_per_day=100) as rig:
        await rig.play(conversation([20] * 3))
        rig.provider.entries.clear()
        await rig.wait(86_400)
    assert len(rig.provider.bills) == 5 and metric(rig.proxy, "pings_total", outcome="missed") == 1


async def test_the_first_ping_that_is_refused_is_the_last():
    async def answer(request):
        if json.loads(await request.read())["max_tokens"] == 0:
            return web.json_response(anthropic.error("revoked"), status=401)
        return web.json_response(anthropic.reply(ask(), Bill(3000, 2900))[0])

    async with scripted(answer, clock=(clock := Clock()), keep_warm_usd_per_day=1) as rig:
        for call in conversation([0]):
            await rig.send(call.body)
        for _ in range(60):
            clock.now += 10
            await rig.proxy.keep_warm.ping_due()
    assert [seen.headers["x-api-key"] for seen in rig.seen] == ["key"] * 3


async def test_the_clients_own_pings_put_ours_off():
    calls = conversation([20] * 3)
    async with proxied(keep_warm_usd_per_day=100) as rig:
        await rig.play(calls)
        for _ in range(3):
            await rig.wait(240)
            await rig.post(calls[-1].body | {"max_tokens": 0, "cache_control": {"type": "ephemeral"}})
    assert len(rig.provider.bills) == len(calls) + 3


@pytest.mark.parametrize("usd", [0.001, 0.03])
async def test_pings_stay_inside_the_budget_even_if_every_one_writes(usd):
    async with proxied(keep_warm_usd_per_day=usd) as rig:
        for seed in range(8):
            await rig.play(conversation([1], seed=seed))
        rig.provider.entries.clear()
        before = rig.provider.cost
        await rig.wait(3600)
    assert (usd > 0.02) == (rig.provider.cost > before)
    assert (rig.provider.cost - before) * INPUT_USD <= usd


async def test_the_budget_holds_over_any_24_hours():
    budget, evening = DailyBudget(1.0), 23 * 3600
    assert await budget.reserve(0.8, evening)
    assert not await budget.reserve(0.8, evening + 86_399)
    assert await budget.reserve(0.8, evening + 90_000)


async def test_the_saving_is_the_mocks_bill_after_pings_and_unread_writes():
    calls = chat_with_breaks()
    async with proxied(keep_warm_usd_per_day=1) as rig:
        await rig.play(calls, lambda body: body | {"stream": True})
        await rig.play(workloads().one_off(3))
    pings = metric(rig.proxy, "usd_total", kind="pings")
    uncached = sum(bill.tokens for bill in rig.provider.bills) - sum(
        bill.tokens for bill in rig.provider.bills if bill.read == bill.tokens
    )
    assert pings > 0
    assert metric(rig.proxy, "saved_usd") == pytest.approx((uncached - rig.provider.cost) * INPUT_USD)
    assert "a net saving of" in rig.proxy.accounts.summary()


async def test_unread_writes_are_a_loss():
    async with proxied() as rig:
        await rig.post(ask())
    assert "a net loss of $0.0023 (25.0%)" in rig.proxy.accounts.summary()


async def test_a_stream_without_usage_is_not_reported_and_we_do_not_ask():
    async with proxied() as rig:
        await rig.post(as_chat(ask()) | {"stream": True})
    assert "stream_options" not in rig.provider.last_body and rig.provider.last_body["model"] == GPT
    assert rig.proxy.accounts.summary().splitlines() == [
        "1 request",
        "Usage not reported: 1 request, left out of the dollars",
    ]


async def test_the_log_has_the_clients_request_what_we_changed_and_no_key(tmp_path):
    with closing(Log(path := tmp_path / "log.jsonl")) as log:
        async with proxied(log) as rig:
            await rig.post(ask(), key="a-secret-of-the-callers")
    record = json.loads(path.read_text())
    assert record["request"] == ask() and record["response"]["usage"]["cache_creation_input_tokens"]
    assert record["proxy"] == {"markers": {"system": "5m", "messages[0].content[0]": "5m"}}
    assert "secret" not in path.read_text()


async def test_the_log_has_a_long_conversation_whole_on_one_line(tmp_path):
    calls = conversation([1] * 10)
    with closing(Log(path := tmp_path / "log.jsonl")) as log:
        async with scripted(log=log) as rig:
            for call in calls:
                await rig.send(json.dumps(call.body, indent=2).encode())
    assert [json.loads(line)["request"] for line in path.read_text().splitlines()] == [c.body for c in calls]
