"""What goes upstream equals the original but for cache fields, and is valid."""

import asyncio
import gzip
import json
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.mock import anthropic, openai
from benchmarks.mock.ledger import RefusedError
from benchmarks.mock.rig import path_of
from benchmarks.mock.server import Clock
from benchmarks.traffic import text
from tests.proxy.strategies import SHAPES
from tests.proxy.support import metric, only_cache_fields_added, scripted


def refusal(body, path):
    """Why the mock would answer 400, if it would."""
    try:
        (anthropic if path.endswith("/messages") else openai).read(body, "")
    except RefusedError as error:
        return str(error)
    return None


def assert_only_cached(original, seen):
    assert only_cache_fields_added(original, seen.body)
    if seen.body != original and seen.target.partition("?")[0].endswith(
        ("/messages", "/completions", "/responses")
    ):
        path = seen.target.partition("?")[0]
        assert refusal(seen.body, path) in (None, refusal(original, path))


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=80)
@given(data=st.data())
def test_conversations_that_grow_branch_and_pause(shape, data):
    heads, field, items = SHAPES[shape]
    head, history, steps = data.draw(heads), [], []
    for _ in range(data.draw(st.integers(1, 6))):
        history = history[: data.draw(st.integers(0, 20))] + data.draw(
            st.lists(items, min_size=1, max_size=3)
        )
        steps.append((data.draw(st.sampled_from([1, 400, 2000, 2000, 50_000])), head | {field: history}))

    async def play():
        async with scripted(clock=(clock := Clock())) as rig:
            for pause_s, body in steps:
                clock.now += pause_s
                await rig.send(body, path_of(body))
                assert_only_cached(body, rig.seen[-1])
        assert not metric(rig.proxy, "changes_total", change="fault")

    asyncio.run(play())


def test_the_comparison_notices_real_changes():
    original = {"system": "a", "tools": [{"z": 1, "a": 2, "cache_control": {"type": "ephemeral"}}]}
    assert only_cache_fields_added(original, original | {"system": [text("a") | {"cache_control": {}}]})
    for change in ({"system": "b"}, {"tools": [{"z": 1, "a": 2}]}, {"tools": [{"a": 2, "z": 1}]}, {"n": 1}):
        assert not only_cache_fields_added(original, original | change)


def exchanges(shared):
    for folder in ("wire", "recordings", "logs/requests"):
        for path in sorted((shared / "data" / folder).rglob("*.jsonl*")):
            if path.name != "index.jsonl":
                raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
                yield from ((path.name, json.loads(line)) for line in raw.splitlines() if line.strip())


async def test_every_recorded_exchange(shared):
    def reply_of(exchange):
        return (exchange["sse"] or json.dumps(exchange["response"], indent=1)).encode()

    async def answer(request):
        kind = "text/event-stream" if exchange["sse"] else "application/json"
        return web.Response(status=exchange["status"], body=reply_of(exchange), content_type=kind)

    patched = 0
    async with scripted(answer) as rig:
        for name, exchange in exchanges(shared):
            url, body = urlsplit(exchange["url"]), exchange["request"]
            target = rig.url + url._replace(scheme="", netloc="").geturl()
            raw, before = json.dumps(body).encode(), len(rig.seen)
            async with rig.session.request(
                exchange.get("method", "POST"), target, data=raw, headers={"x-api-key": name}
            ) as reply:
                assert (reply.status, await reply.read()) == (exchange["status"], reply_of(exchange))
            assert_only_cached(body, rig.seen[before])
            patched += rig.seen[before].raw != raw
    assert patched > 50
    assert not metric(rig.proxy, "changes_total", change="fault")
