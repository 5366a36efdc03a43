"""The latency that a gateway adds to a growing conversation of about 130 KB, beside LiteLLM.

python -m benchmarks.proxy_latency [--data FOLDER] [--litellm EXECUTABLE]
"""

import argparse
import asyncio
import json
import os
import statistics
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks import gateways, traffic
from benchmarks.mock import anthropic
from benchmarks.mock.ledger import Bill
from benchmarks.mock.server import serving

SIZE_BYTES = 130_000
WARM_UP, TURNS = 20, 200
HEADERS = {"x-api-key": "key", "anthropic-version": "2023-06-01", "content-type": "application/json"}


def instant_upstream():
    reply, _ = anthropic.reply({"model": traffic.CLAUDE}, Bill(33_000, 32_000, {"5m": 900}))

    async def answer(request):
        await request.read()
        return web.json_response(reply)

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/messages", answer)
    return app


def conversations(made, size_bytes):
    """Airline conversations end to end, each turn from a tenth below the size to a tenth above it."""
    while True:
        body = made.agent(1)[-1].body
        while len(raw := json.dumps(body, separators=(",", ":")).encode()) < 1.1 * size_bytes:
            if len(raw) < 0.8 * size_bytes:
                more = made.agent(1)[-1].body["messages"]
            else:
                more = made.agent(1)[-1].body["messages"][1:3]
            body = body | {"messages": body["messages"] + more}
            if len(raw) > 0.9 * size_bytes:
                yield raw


async def seconds(session, url, raw):
    start = time.perf_counter()
    async with session.post(f"{url}/v1/messages", data=raw, headers=HEADERS) as reply:
        assert reply.status == 200, await reply.text()
        await reply.read()
    return time.perf_counter() - start


async def run(arguments):
    turns = conversations(traffic.Workloads.from_folder(arguments.data), arguments.bytes)
    bodies = [next(turns) for _ in range(WARM_UP + TURNS)]
    print(f"About {len(json.loads(bodies[-1])['messages'])} messages a request\n")
    print("| Gateway | Added median, ms | Added 99th percentile, ms |\n|---|---|---|")
    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(serving(instant_upstream()))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        contenders = {
            "reprefix": gateways.reprefix(upstream),
            "reprefix --repair": gateways.reprefix(upstream, "--repair"),
        }
        if arguments.litellm:
            contenders["LiteLLM"] = gateways.litellm(arguments.litellm, upstream)
            contenders["LiteLLM, LITELLM_RUST=1"] = gateways.litellm(arguments.litellm, upstream, rust=True)
        for name, contender in contenders.items():
            async with contender as (url, _):
                added = [
                    await seconds(session, url, raw) - await seconds(session, upstream, raw) for raw in bodies
                ]
            percentiles = statistics.quantiles(added[WARM_UP:], n=100)
            print(f"| {name} | {percentiles[49] * 1e3:.2f} | {percentiles[98] * 1e3:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("REPREFIX_TEST_DATA", "."), "data"))
    parser.add_argument("--litellm", help="its executable, from an environment of its own")
    parser.add_argument("--bytes", type=int, default=SIZE_BYTES)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
