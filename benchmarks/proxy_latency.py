"""The latency that a gateway adds to a growing conversation of about 130 KB, beside LiteLLM.

python -m benchmarks.proxy_latency [--data FOLDER] [--litellm EXECUTABLE]
"""

import argparse
import asyncio
import os
import statistics
import time
from itertools import islice
from pathlib import Path

import aiohttp
from aiohttp import web
from msgspec.json import encode

from benchmarks import gateways, traffic
from benchmarks.mock import anthropic
from benchmarks.mock.ledger import Bill
from benchmarks.mock.rig import path_of
from benchmarks.mock.server import serving
from benchmarks.shapes import Shapes

SIZE_BYTES = 130_000
WARM_UP = 20
HEADERS = {"x-api-key": gateways.KEY, "anthropic-version": "2023-06-01", "content-type": "application/json"}


def instant_upstream():
    reply, _ = anthropic.reply({"model": traffic.CLAUDE}, Bill(33_000, 32_000, {"5m": 900}))

    async def answer(request):
        await request.read()
        return web.json_response(reply)

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", answer)
    return app


def airline(made):
    """Recorded conversations end to end, whose messages are short."""
    while True:
        messages = made.agent(1)[-1].body["messages"]
        yield from (messages[at : at + 2] for at in range(1, len(messages), 2))


def prose(made):
    """Messages of a kilobyte."""
    while True:
        yield made.chats(1, (2, 2), tokens=250)[-1].body["messages"][1:]


def conversations(made, turns, size_bytes=SIZE_BYTES):
    """Each grows by one turn a request, from a tenth below the size to a tenth above it."""
    while True:
        body = made.agent(1)[0].body
        while (size := len(encode(body))) < 1.1 * size_bytes:
            if size > 0.9 * size_bytes:
                yield body
            body = body | {"messages": body["messages"] + next(turns)}


async def seconds(session, url, raw):
    start = time.perf_counter()
    async with session.post(url, data=raw, headers=HEADERS) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()
    return time.perf_counter() - start


async def added_ms(session, gateway, upstream, bodies):
    """The median and 99th percentile of a request through the gateway, less the same sent directly."""
    path, added = path_of(bodies[0]), []
    for raw in map(encode, bodies):
        added.append(
            await seconds(session, gateway + path, raw) - await seconds(session, upstream + path, raw)
        )
    percentiles = statistics.quantiles(added[WARM_UP:], n=100)
    return f"{percentiles[49] * 1e3:.2f} ({percentiles[98] * 1e3:.1f})"


async def run(arguments):
    made = Shapes.from_folder(arguments.data)
    shapes = [
        list(islice(conversations(made, turns(made), arguments.bytes), WARM_UP + arguments.requests))
        for turns in (prose, airline)
    ]
    heads = " | ".join(
        f"{statistics.median(len(b['messages']) for b in each):.0f} messages" for each in shapes
    )
    print(f"| Added ms: median (99th percentile) | {heads} |\n|---|---|---|")
    async with serving(instant_upstream()) as upstream, aiohttp.ClientSession() as session:

        async def row(name, gateway, convert=lambda body: body):
            async with gateway as (url, _):
                cells = [await added_ms(session, url, upstream, list(map(convert, each))) for each in shapes]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

        await row("reprefix", gateways.reprefix(upstream))
        await row("reprefix --repair", gateways.reprefix(upstream, "--repair"))
        await row("reprefix, GPT-5.6 Chat", gateways.reprefix(upstream), traffic.as_chat)
        await row("reprefix, GPT-5.6 Responses", gateways.reprefix(upstream), traffic.as_responses)
        await row("reprefix, GPT-5.4 Chat", gateways.reprefix(upstream), traffic.as_older_chat)
        if arguments.litellm:
            await row("LiteLLM", gateways.litellm(arguments.litellm, upstream))
            await row("LiteLLM, LITELLM_RUST=1", gateways.litellm(arguments.litellm, upstream, rust=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("REPREFIX_TEST_DATA", "."), "data"))
    parser.add_argument("--litellm", help="its executable, from an environment of its own")
    parser.add_argument("--bytes", type=int, default=SIZE_BYTES)
    parser.add_argument("--requests", type=int, default=200)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
