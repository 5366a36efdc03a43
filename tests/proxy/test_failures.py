import asyncio
import json
import socket

import aiohttp
import pytest
from aiohttp import web

from benchmarks.mock.anthropic import error
from benchmarks.mock.rig import proxy_to
from reprefix.placement.placer import Placer
from tests.proxy.support import ask, metric, scripted, succeed


def refusing_markers(message, status=400):
    async def answer(request):
        if b"cache_control" in await request.read():
            return web.json_response(error(message), status=status)
        return await succeed(request)

    return answer


@pytest.mark.parametrize(
    "message",
    ["system.0.cache_control: Extra inputs are not permitted", "system: Input should be a valid string"],
)
async def test_a_refused_patch_is_followed_by_the_original_and_not_tried_again(message):
    raw = json.dumps(ask(), indent=2).encode()
    async with scripted(refusing_markers(message)) as rig:
        assert [(await rig.send(raw))[0] for _ in range(2)] == [200, 200]
    assert [seen.raw == raw for seen in rig.seen] == [False, True, True]


async def test_the_original_goes_out_only_once():
    async def answer(request):
        return web.json_response(error("cache_control: no"), status=400)

    async with scripted(answer) as rig:
        assert (await rig.send(ask()))[0] == 400
    assert len(rig.seen) == 2


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "max_tokens: too large"), (429, "cache write limit"), (500, "cache failure"), (529, "Overloaded")],
)
async def test_other_errors_reach_the_caller_and_nothing_is_repeated(status, message):
    async def answer(request):
        return web.json_response(error(message), status=status, headers={"retry-after": "7"})

    async with scripted(answer) as rig, rig.post(ask()) as reply:
        assert (reply.status, reply.headers["retry-after"]) == (status, "7")
        assert await reply.read() == json.dumps(error(message)).encode()
    assert len(rig.seen) == 1


@pytest.mark.parametrize("method", ["place", "confirm"])
async def test_a_fault_of_ours_costs_no_request_and_quotes_no_prompt(monkeypatch, caplog, method):
    body = ask("private words")

    def broken(*arguments):
        raise KeyError(body["messages"])

    monkeypatch.setattr(Placer, method, broken)
    async with scripted() as rig:
        assert (await rig.send(body))[0] == 200
    assert [seen.body == body for seen in rig.seen] == [method == "place"]
    assert "KeyError" in caplog.text and "private" not in caplog.text


async def test_a_reset_is_a_502_and_is_not_repeated():
    async def answer(request):
        request.transport.abort()
        return web.Response()

    async with scripted(answer) as rig:
        status, body = await rig.send(ask())
    assert (status, len(rig.seen)) == (502, 1)
    assert "reset the connection" in json.loads(body)["error"]["message"]


async def test_an_upstream_that_is_down_is_a_502_that_quotes_no_key():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        upstream = f"http://127.0.0.1:{unused.getsockname()[1]}"
        async with (
            proxy_to(upstream) as (_, url),
            aiohttp.request("GET", f"{url}/v1beta/models?key=secret") as reply,
        ):
            message = (await reply.json())["error"]["message"]
    assert reply.status == 502 and "cannot connect" in message and "secret" not in message


@pytest.mark.parametrize("headers", [{}, {"content-length": "100"}])
async def test_a_cut_reply_arrives_cut(headers):
    received = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await received.wait()
        request.transport.abort()
        return response

    async with scripted(answer) as rig, rig.post(ask(stream=True)) as reply:
        assert await reply.content.readexactly(9) == b"data: 1\n\n"
        received.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    assert len(rig.seen) == 1


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_stall_lasts_until_the_caller_leaves_which_cancels_the_call(has_begun):
    stalled, cancelled = asyncio.Event(), asyncio.Event()

    async def answer(request):
        if has_begun:
            await web.StreamResponse().prepare(request)
        stalled.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with scripted(answer) as rig:
        call = asyncio.create_task(rig.send(ask()))
        await stalled.wait()
        assert not (await asyncio.wait([call], timeout=0.05))[0]
        call.cancel()
        await cancelled.wait()


@pytest.mark.parametrize("end", ["begins", "fails", "leaves"])
async def test_followers_wait_for_their_leader_and_no_longer(end):
    leading, go = asyncio.Event(), asyncio.Event()

    async def answer(request):
        if b"Lead?" not in await request.read():
            return await succeed(request)
        leading.set()
        await go.wait()
        response = web.StreamResponse(status=200 if end == "begins" else 529)
        await response.prepare(request)
        await response.write(b"data: {}\n\n")
        return await asyncio.Event().wait()

    async with scripted(answer, hold_back_s=3600) as rig:
        leader = asyncio.create_task(rig.send(ask("Lead?")))
        await leading.wait()
        followers = asyncio.gather(*(rig.send(ask(f"{n}?")) for n in range(5)))
        # Another tenant with the same prompt neither waits nor learns that anyone is writing it.
        await rig.send(ask("Stranger?"), key="other")
        assert len(rig.seen) == 2
        leader.cancel() if end == "leaves" else go.set()
        assert [status for status, _ in await followers] == [200] * 5
        leader.cancel()


async def test_a_retry_after_a_failure_is_no_sign_of_reuse():
    async def answer(request):
        return web.Response(status=429) if len(rig.seen) % 2 else await succeed(request)

    async with scripted(answer) as rig:
        for seed in range(20):
            assert [(await rig.send(ask(seed=seed)))[0] for _ in range(2)] == [429, 200]
    assert b"cache_control" in rig.seen[1].raw and b"cache_control" not in rig.seen[-1].raw


async def test_a_follower_waits_no_longer_than_the_limit():
    leading = asyncio.Event()

    async def answer(request):
        if leading.is_set():
            return await succeed(request)
        leading.set()
        return await asyncio.Event().wait()

    async with scripted(answer, hold_back_s=0.05) as rig:
        leader = asyncio.create_task(rig.send(ask("Lead?")))
        await leading.wait()
        assert (await rig.send(ask()))[0] == 200
        leader.cancel()
    assert metric(rig.proxy, "hold_back_seconds_count") == 1
