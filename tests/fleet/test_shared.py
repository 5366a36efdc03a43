"""Two proxies on a real Redis."""

import asyncio
from contextlib import aclosing

import pytest

from benchmarks import gateways
from benchmarks.mock.rig import Rig, direct, proxied, proxy_to
from benchmarks.mock.server import Provider, serving
from reprefix.dispatch.shared import Feed, SharedBudget, connect
from reprefix.errors import InvalidInputError
from reprefix.proxy.fleet_state import share_placement
from tests.fleet.rig import chat, free_port, redis_server, until
from tests.proxy.support import conversation

NOW = 1_800_000_000.0


@pytest.fixture
async def state(yard):
    return await yard.enter_async_context(redis_server(free_port()))


async def events(state, count):
    """Wait until the stream has so many, and both proxies have read them all and are asking for more."""
    async with aclosing(connect(state)) as redis:

        async def read():
            is_written = await redis.xlen("reprefix:1:events") >= count
            return is_written and (await redis.info("clients"))["blocked_clients"] == 2

        await until(read)
        return await redis.xrange("reprefix:1:events")


async def test_proxies_share_routing_and_owners_and_a_new_one_catches_up(yard, state):
    replicas = (await yard.replicas(4)).values()
    first, second = [await yard.proxy(replicas, state) for _ in range(2)]
    homes = [await first.where(chat(topic), key="secret-key") for topic in range(12)]
    stored = await first.send({"input": "Hello."}, "/v1/responses")
    stream = await events(state, 14)
    assert not any(text in repr(stream) for text in ("All about", "secret-key", stored["id"]))
    third = await yard.proxy(replicas, state)
    await third.shows("state_connected", [1])
    for other in (second, third):
        assert [await other.where(chat(n), key="secret-key") for n in reversed(range(12))] == homes[::-1]
    before = sum(len(replica.bodies) for replica in replicas)
    assert await second.where(None, f"/v1/responses/{stored['id']}", method="GET") == stored["replica"]
    assert sum(len(replica.bodies) for replica in replicas) == before + 1


async def test_a_process_places_markers_from_what_another_saw(yard, state):
    provider, document = Provider(), {"type": "text", "text": "A long document. " * 1000}
    url = await yard.enter_async_context(serving(provider.app()))
    processes = [await yard.enter_async_context(gateways.reprefix(url, "--state", state)) for _ in range(2)]
    for number, (address, _) in enumerate(processes[:1] * 3 + processes[1:]):
        content = [
            document,
            {"type": "text", "text": f"Note {number}. " * 500},
            {"type": "text", "text": "Why?"},
        ]
        body = {
            "model": "claude-sonnet-4-6",
            "max_tokens": 5,
            "messages": [{"role": "user", "content": content}],
        }
        await (await yard.client(address)).send(body, "/v1/messages")
        await events(state, number + 1)
    *_, learned, other = provider.bills
    assert other.read == learned.read > 0
    assert other.cost == learned.cost


async def test_a_conversation_over_two_proxies_is_kept_warm_once(yard, state):
    calls = conversation([20] * 4)
    async with proxied(keep_warm_usd_per_day=1) as alone:
        await alone.play(calls)
        await alone.wait(280)
    rig = await yard.enter_async_context(direct())
    clock, rigs, feeds = rig.provider.clock, [], []
    for _ in range(2):
        options = {"clock": clock, "keep_warm_usd_per_day": 1, "shares_state": True}
        proxy, url = await yard.enter_async_context(proxy_to(rig.url, **options))
        rigs.append(Rig(rig.provider, rig.session, url, proxy))
        feed = Feed(await yard.enter_async_context(aclosing(connect(state))))
        share_placement(proxy.placer, feed, proxy.keep_warm.schedule)
        feeds.append(asyncio.create_task(feed.run()))
    for number in range(len(calls)):
        clock.now += 20
        await rigs[number % 2].post(calls[number].body)
        await events(state, number + 1)
    clock.now += 280
    for each in rigs:
        await each.proxy.keep_warm.ping_due()
    for feed in feeds:
        feed.cancel()
    await asyncio.wait(feeds)
    assert len(rig.provider.bills) == len(alone.provider.bills) == len(calls) + 1
    assert rig.provider.cost == pytest.approx(alone.provider.cost)


async def test_proxies_carry_on_without_redis_and_share_again_when_it_returns(yard, caplog):
    replicas, port = (await yard.replicas(4)).values(), free_port()
    async with redis_server(port) as state:
        first, second = [await yard.proxy(replicas, state) for _ in range(2)]
        await first.shows("state_connected", [1])
    homes = [await first.where(chat(topic)) for topic in range(12)]
    await first.shows("state_connected", [0])
    async with redis_server(port):
        await events(state, 12)
        await second.shows("state_connected", [1])
        assert [await second.where(chat(topic)) for topic in reversed(range(12))] == homes[::-1]
    assert "carries on alone" in caplog.text


async def test_an_event_that_cannot_be_read_is_passed_over(yard, state, caplog):
    async with aclosing(connect(state)) as redis:
        for fields in (
            {"other": "x"},
            {"topic": "fleet", "message": "x"},
            {"topic": "placement", "message": "x"},
        ):
            await redis.xadd("reprefix:1:events", fields)
    client = await yard.proxy((await yard.replicas(2)).values(), state)
    await client.shows("state_connected", [1])
    assert await client.where(chat("cats"))
    assert caplog.text.count("passed over") == 3


async def test_one_budget_holds_for_all_and_survives_an_outage(yard):
    port = free_port()
    clients = [
        await yard.enter_async_context(aclosing(connect(f"redis://127.0.0.1:{port}"))) for _ in range(2)
    ]
    one, two = (SharedBudget(10.0, client) for client in clients)
    async with redis_server(port):
        assert sum(await asyncio.gather(*(budget.reserve(4, NOW) for budget in (one, two)))) == 2
        assert not await one.reserve(4, NOW)
        await one.settle(4, 1, NOW)
    assert [await one.reserve(3, NOW) for _ in range(2)] == [True, False]
    async with redis_server(port):
        await asyncio.sleep(0.05)
        assert not await one.reserve(3, NOW + 3600)
        assert await one.reserve(3, NOW + 26 * 3600)


async def test_what_one_proxy_gives_back_the_others_may_spend(yard, state):
    redis = await yard.enter_async_context(aclosing(connect(state)))
    one, two = SharedBudget(10.0, redis), SharedBudget(10.0, redis)
    assert [await one.reserve(9, NOW), await two.reserve(2, NOW)] == [True, False]
    await one.settle(9, 1, NOW)
    assert [await two.reserve(usd, NOW) for usd in (8.5, 1)] == [True, False]
    assert await SharedBudget(10.0, redis).reserve(10, NOW + 26 * 3600)
    assert await redis.hlen("reprefix:1:spend") == 1


@pytest.mark.parametrize("url", ["http://:password@127.0.0.1:1", "redis://:password@127.0.0.1:1?colour=red"])
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(InvalidInputError, match="redis://host") as raised:
        connect(url)
    assert "password" not in str(raised.value)
