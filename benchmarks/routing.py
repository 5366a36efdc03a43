"""Hit rate and balance over 8 simulated replicas with bounded caches, under each way to route.

python -m benchmarks.routing [--data FOLDER] [--trace NAME] [--router 'COMMAND']...

Time is simulated. A router's COMMAND starts a real process, which gets the same requests over HTTP: {urls}
stands for the replicas, and {upstreams} for the same as repeated --upstream options.
"""

import argparse
import asyncio
import heapq
import json
import os
import random
import shlex
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import count
from pathlib import Path
from zlib import crc32

import aiohttp
from aiohttp import web

from benchmarks.gateways import running
from benchmarks.mock.server import serving
from benchmarks.traffic import read_lines
from reprefix.dispatch.routing import Router, Trail
from reprefix.formats import FORMATS
from reprefix.plan.capacity import Blocks, BoundedCache, replay
from reprefix.plan.traces import read_trace

REPLICAS = 8
PREFILL_TOKENS_PER_S, OUTPUT_TOKENS_PER_S = 8000, 40


@dataclass(frozen=True)
class Arrival:
    time: float
    parts: list[str]  # the system text, the first message, and the rest
    blocks: Blocks  # as the replica's cache sees it
    output_tokens: int

    @property
    def body(self):
        """As plain text, which every router matches in full."""
        return {"model": "simulated", "prompt": "".join(self.parts), "stream": True}


def mooncake(data):
    """The trace has no text, so a block is its id's digest, repeated to four characters a token."""
    rows = read_trace(str(data / "traces/mooncake-conversation.jsonl.gz"))
    texts = {name: sha256(b"%d" % name).hexdigest() * 32 for row in rows for name in row.hash_ids}
    return [
        Arrival(
            row.timestamp / 1000, [texts[name] for name in row.hash_ids], row.blocks(512), row.output_length
        )
        for row in rows
    ]


def conversations(records, every_s=2.0, seed=0):
    """A conversation starts every few seconds and takes 3 to 20 s a turn. Caches hold blocks of 16 tokens."""
    pauses, arrivals = random.Random(seed), []
    for number, record in enumerate(records):
        time, parts = number * every_s, [json.dumps([record["tools"], record["messages"][0]])]
        for message in record["messages"][1:]:
            if message["role"] == "assistant":
                text = "".join(parts)
                ids = [hash(text[start : start + 64]) for start in range(0, len(text) - 63, 64)]
                blocks = Blocks(None, ids, [16] * len(ids), len(text) // 4)
                arrivals.append(Arrival(time, list(parts), blocks, len(json.dumps(message)) // 4))
                time += pauses.uniform(3, 20)
            parts.append(json.dumps(message))
    return sorted(arrivals, key=lambda arrival: arrival.time)


def airline(data):
    return conversations(read_lines(data / "conversations/tau-bench-airline.jsonl.gz"))


TRACES = {"mooncake": (mooncake, 1_000_000), "airline": (airline, 32_000)}


def in_process(choose):
    """A router is `async (arrival, open_requests) -> (replica, end)`, where `await end()` ends the reply."""

    async def route(arrival, open_requests):
        return choose(arrival, open_requests), lambda: asyncio.sleep(0)

    return route


def round_robin():
    turns = count()
    return in_process(lambda *_: next(turns) % REPLICAS)


def by_hash(part):
    return in_process(
        lambda arrival, _: sha256("".join(arrival.parts[: part + 1]).encode()).digest()[0] % REPLICAS
    )


def ours():
    router = Router(map(str, range(REPLICAS)))

    def choose(arrival, open_requests):
        trail = Trail.of(b"", FORMATS["completions"].parse(arrival.body).segments)
        name = router.choose(trail, {str(n): open_requests[n] for n in range(REPLICAS)}, arrival.time)
        router.record(name, trail, arrival.time, float("inf"))
        return int(name)

    return in_process(choose)


@lru_cache(maxsize=1)
def rendered(body):
    """vllm-router matches the ids that its workers give it. Here an id stands for 64 characters."""
    text = json.loads(body)["prompt"].encode()
    ids = [crc32(text[start : start + 64]) >> 1 for start in range(0, len(text), 64)]
    return json.dumps([{"token_ids": ids}])


@asynccontextmanager
async def process(command):
    """Each replica begins its stream at once, and holds it open until the simulation ends it."""
    arrived = asyncio.Queue()

    def replica(number):
        async def answer(request):
            if request.path == "/v1/completions/render":
                return web.json_response(text=rendered(await request.read()))
            if request.path != "/v1/completions":
                return web.json_response({"data": [{"id": "simulated"}], "model_path": "simulated"})
            await request.read()
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"data: {}\n\n")
            arrived.put_nowait((number, ended := asyncio.Event()))
            await ended.wait()
            await response.write(b"data: [DONE]\n\n")
            return response

        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", answer)
        return app

    async def route(arrival, _):
        reply = await session.post(f"{url}/v1/completions", json=arrival.body)
        reply.raise_for_status()
        number, ended = await arrived.get()
        return number, lambda: ended.set() or reply.read()

    async with AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(serving(replica(number))) for number in range(REPLICAS)]
        line = command.format(urls=" ".join(urls), upstreams=" ".join(f"--upstream {each}" for each in urls))
        url, _ = await stack.enter_async_context(running(shlex.split(line), "/health"))
        await asyncio.sleep(3)  # for it to find its replicas
        session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        yield route


async def simulate(arrivals, capacity_tokens, route):
    """The hit rate, and the busiest replica's load over the mean: in requests, and in tokens computed."""
    caches = [BoundedCache(capacity_tokens) for _ in range(REPLICAS)]
    open_requests, requests, computed, ends = Counter(), Counter(), Counter(), []
    for order, arrival in enumerate(arrivals):
        while ends and ends[0][0] <= arrival.time:
            *_, replica, end = heapq.heappop(ends)
            open_requests[replica] -= 1
            await end()
        replica, end = await route(arrival, open_requests)
        cold = arrival.blocks.tokens - caches[replica].serve(arrival.blocks)
        open_requests[replica] += 1
        requests[replica] += 1
        computed[replica] += cold
        lasts_s = cold / PREFILL_TOKENS_PER_S + arrival.output_tokens / OUTPUT_TOKENS_PER_S
        heapq.heappush(ends, (arrival.time + lasts_s, order, replica, end))
    await asyncio.gather(*(end() for *_, end in ends))
    hit_rate = 1 - computed.total() / sum(arrival.blocks.tokens for arrival in arrivals)
    return hit_rate, *(max(load.values()) * REPLICAS / load.total() for load in (requests, computed))


def pooled(arrivals, capacity_tokens):
    return replay([arrival.blocks for arrival in arrivals], capacity_tokens * REPLICAS).hit_rate


async def report(data, trace, commands):
    load, capacity = TRACES[trace]
    arrivals = load(data)
    best = pooled(arrivals, capacity)
    print(f"{trace}: {len(arrivals):,} requests, {capacity:,} tokens a replica; pooled, {best:.3f}")
    print("hit rate  of pooled  requests  computed  router")

    async def row(name, route):
        hit_rate, requests, computed = await simulate(arrivals, capacity, route)
        print(
            f"{hit_rate:8.3f}  {hit_rate / best:9.1%}  {requests:8.2f}  {computed:8.2f}  {name}", flush=True
        )

    if not commands:
        await row("round-robin", round_robin())
        await row("hash of the first message", by_hash(0))
        await row("hash up to the first user message", by_hash(1))
        await row("reprefix", ours())
    for command in commands:
        async with process(command) as route:
            await row(command, route)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("REPREFIX_TEST_DATA", ""), "data"))
    parser.add_argument("--trace", choices=TRACES)
    parser.add_argument("--router", action="append", default=[])
    options = parser.parse_args()
    for name in [options.trace] if options.trace else TRACES:
        asyncio.run(report(options.data, name, options.router))
