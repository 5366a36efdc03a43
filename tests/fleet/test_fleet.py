import asyncio
import math

import aiohttp
import pytest

from reprefix import Prompt, formats
from reprefix.errors import InvalidInputError
from reprefix.proxy.fleet_calls import Errand
from reprefix.proxy.upstream import Call
from tests.fleet.rig import chat, free_port, until

HOSTED = "gpt-4o"


@pytest.fixture
async def replicas(yard):
    return await yard.replicas(3)


@pytest.fixture
async def client(yard, replicas):
    return await yard.proxy(replicas.values(), hold_back_s=0)


@pytest.mark.parametrize("model", ["local", HOSTED])
async def test_requests_spread_and_follow_their_prefix(client, model):
    topics = ("ants", "bees", "cats")
    homes = [await client.where(chat(topic, model=model)) for topic in topics]
    assert sorted(homes) == ["a", "b", "c"]
    assert [
        await client.where(chat(topic, "?", "!", "More?", model=model)) for topic in topics[::-1]
    ] == homes[::-1]


async def test_a_burst_on_one_prefix_spills_over(client, replicas):
    for replica in replicas.values():
        replica.gate.clear()
    burst = asyncio.gather(*(client.where(chat("cats", f"{n}?")) for n in range(60)))

    async def all_arrived():
        return sum(await client.metric("replica_open_requests")) == 60

    await until(all_arrived)
    assert max(await client.metric("replica_open_requests")) <= 1.25 * 20 + 7
    for replica in replicas.values():
        replica.gate.set()
    await burst
    await client.shows("replica_open_requests", [0, 0, 0])


@pytest.mark.parametrize("fault", ["headers", "hang", 429, 502, 503])
async def test_a_request_moves_before_its_first_byte(client, replicas, fault, monkeypatch):
    home = await client.where(chat("cats"))
    monkeypatch.setattr("reprefix.proxy.fleet.PROBE_TIMEOUT_S", 0.2)
    replicas[home].fault = fault
    assert await client.where(chat("cats")) != home


async def test_a_reply_that_has_begun_is_cut_and_not_repeated(client, replicas):
    replicas[await client.where(chat("cats"))].fault = "midway"
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.send(chat("cats"))
    assert sum(len(replica.bodies) for replica in replicas.values()) == 2


@pytest.mark.parametrize(("fault", "status", "sent"), [("headers", 502, 2), (504, 504, 2), (429, 200, 3)])
async def test_what_a_provider_may_have_billed_is_not_repeated(client, replicas, fault, status, sent):
    replicas[await client.where(chat("cats", model=HOSTED))].fault = fault
    assert (await client.send(chat("cats", model=HOSTED)))["status"] == status
    assert sum(len(replica.bodies) for replica in replicas.values()) == sent


@pytest.mark.parametrize(("fault", "status", "sent"), [(400, 400, 1), (429, 429, 5), ("headers", 502, 3)])
async def test_when_every_replica_fails_the_caller_hears_how(yard, fault, status, sent):
    replicas = (await yard.replicas(5)).values()
    for replica in replicas:
        replica.fault = fault
    assert (await (await yard.proxy(replicas)).send(chat("cats")))["status"] == status
    assert sum(len(replica.bodies) for replica in replicas) == sent


async def test_an_unreachable_replica_costs_no_request(yard):
    [replica] = (await yard.replicas(1)).values()
    client = await yard.proxy([f"http://127.0.0.1:{free_port()}", replica])
    assert {await client.where(chat(topic, model=HOSTED)) for topic in range(4)} == {"a"}
    await client.shows("replica_admitted", [0, 1])


async def test_replicas_are_ejected_and_readmitted_but_never_the_last(client, replicas):
    replicas["a"].healthy = replicas["b"].healthy = False
    await client.shows("replica_admitted", [0, 0, 1])
    replicas["c"].healthy = False
    await asyncio.sleep(0.2)
    assert {await client.where(chat(topic)) for topic in range(4)} == {"c"}
    replicas["a"].healthy = True
    await client.shows("replica_admitted", [1, 0, 0])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_id_returns_to_its_owner(client, replicas, stream):
    firsts = [
        await client.send({"input": f"{n} " * 500, "stream": stream}, "/v1/responses") for n in range(3)
    ]
    for first in firsts[::-1]:
        second = await client.send({"input": "Go on.", "previous_response_id": first["id"]}, "/v1/responses")
        assert second["replica"] == first["replica"]
        assert await client.where(None, f"/v1/responses/{second['id']}", method="GET") == first["replica"]
    assert [len(replica.bodies) for replica in replicas.values()] == [3, 3, 3]


async def test_a_named_cache_returns_to_its_owner_even_after_a_restart(yard, client, replicas):
    bodies = [{"model": "local", "contents": [{"parts": [{"text": f"{n} " * 500}]}]} for n in range(3)]
    caches = [await client.send(body, "/v1beta/cachedContents") for body in bodies]
    for proxy, asked in ((client, 9), (await yard.proxy(replicas.values()), None)):
        for cache in caches:
            using = bodies[0] | {"cachedContent": cache["name"]}
            assert await proxy.where(using, "/v1beta/models/local:generateContent") == cache["replica"]
            assert await proxy.where(None, f"/v1beta/{cache['name']}", method="DELETE") == cache["replica"]
        assert asked in (None, sum(len(replica.bodies) for replica in replicas.values()))


async def test_a_stored_id_does_not_move_when_its_owner_fails(client, replicas):
    first = await client.send({"input": "Hello."}, "/v1/responses")
    replicas[first["replica"]].fault = "headers"
    reply = await client.send({"input": "Go on.", "previous_response_id": first["id"]}, "/v1/responses")
    assert reply["status"] == 502


async def test_tenants_get_salts_of_their_own(client, replicas):
    async def salt(key, model="local", **fields):
        body = replicas[await client.where(chat("cats", model=model, **fields), key=key)].bodies[-1]
        assert body["messages"] == chat("cats")["messages"]
        return body.get("cache_salt")

    ann = await salt("ann")
    assert ann == await salt("ann")
    others = [await salt("bob"), *[await salt(key, cache_salt=ann) for key in ("ann", "bob", None)]]
    assert len({ann, *others, None}) == 6
    assert await salt("ann", HOSTED) is None


async def test_a_body_that_only_the_engine_can_read_is_salted_too(client, replicas):
    bodies = [
        chat("cats"),
        chat("cats", "Half of a pair: \ud83d"),
        chat("cats", cache_salt="own", seed=math.nan),
    ]
    salts = {replicas[await client.where(body)].bodies[-1]["cache_salt"] for body in bodies}
    assert [len(salt) for salt in salts] == [64]


async def test_calls_without_a_prefix_spread_unless_they_may_need_stored_state(client):
    assert {await client.where({"input": "Text."}, "/v1/embeddings") for _ in range(3)} == {"a", "b", "c"}
    assert {await client.where({"input_file_id": "file"}, "/v1/batches") for _ in range(3)} == {"a"}


async def test_an_engine_without_salts_is_asked_once_for_each_tenant(yard):
    [replica] = (await yard.replicas(1)).values()
    replica.refuses_salt, client = True, await yard.proxy([replica], provider="self-hosted")
    for key in ("ann", "ann", "bob"):
        await client.where(chat("cats"), key=key)
    assert ["cache_salt" in body for body in replica.bodies] == [True, False, False, True, False]


async def test_a_ping_goes_to_its_entry_or_nowhere(client, replicas):
    body = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 5,
        "messages": chat("cats", "Long. " * 2000)["messages"][1:],
    }
    home = await client.where(body, "/v1/messages")
    replicas[home].fault = 429
    assert (await client.send(body | {"max_tokens": 0}, "/v1/messages"))["status"] == 429


async def test_the_lifetime_is_that_of_the_markers_sent(client):
    prompt, rules = Prompt("Rules.").user("Why?"), client.proxy.rules_for("claude-sonnet-4-6")
    unmarked = formats.FORMATS["anthropic"].parse({"messages": []})
    for ttl, seconds in (("5m", 300), ("1h", 3600)):
        call = Call("POST", "/v1/messages", {}, formats.encode(prompt.anthropic("m", ttl=ttl)), "", unmarked)
        assert Errand.of(call, rules).lifetime_s == seconds


async def test_a_replica_given_twice_is_refused(yard):
    with pytest.raises(InvalidInputError, match="twice"):
        await yard.proxy(["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"])
