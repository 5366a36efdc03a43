"""The real `reprefix proxy` under stress, on loopback. It exits with an error if any check fails.

python -m benchmarks.soak_proxy [mixed | streams | memory] [--requests N] [--seed N]
"""

import argparse
import asyncio
import json
import random
import resource
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import gateways, traffic
from benchmarks.mock import anthropic
from benchmarks.mock.ledger import Bill
from benchmarks.mock.rig import path_of
from benchmarks.mock.server import serving
from reprefix.web.limits import MAX_BODY_BYTES

PATIENCE_S = 60
MOST_GROWTH = 0.05
KEY = "a-secret-of-tenant-"
FILLER = "The harbor lantern burns all winter. " * 150
REPLY = "".join(anthropic.reply({"model": traffic.CLAUDE}, Bill(1500, 1400))[1]).encode()
PADDING = b": " + b"x" * 2**16 + b"\n\n"
FLOOD = 200  # paddings, far more than any socket's buffer
CONVERSIONS = (lambda body: body, traffic.as_chat, traffic.as_responses)


@dataclass
class Upstream:
    """Behaves as each request's `x-act` header says, and counts what it is serving."""

    open: int = 0
    seen: Counter = field(default_factory=Counter)
    finish: asyncio.Event = field(default_factory=asyncio.Event)

    async def answer(self, request):
        await request.read()
        self.seen[request.headers.get("x-id")] += 1
        self.open += 1
        try:
            return await self._act(request, request.headers.get("x-act"))
        finally:
            self.open -= 1

    async def _act(self, request, act):
        if act == "limited":
            return web.json_response(anthropic.error("slow down"), status=429, headers={"retry-after": "7"})
        if act == "reset":
            request.transport.abort()
            return web.Response()
        if act == "stalled":
            await self.finish.wait()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(REPLY[:400])
            if act == "cut":
                request.transport.close()
            if act == "held":
                await self.finish.wait()
            await response.write(REPLY[400:])
            for _ in range(FLOOD * (act == "flooded")):
                await response.write(PADDING)
        return response


@dataclass
class Soak:
    upstream: Upstream
    session: aiohttp.ClientSession
    url: str
    pick: random.Random

    def body(self):
        """One of many prompts, in any of three APIs, with a conversation that is new."""
        turns = [
            {"role": role, "content": [traffic.text(f"{self.pick.getrandbits(64):x}")]}
            for role in ("user", "assistant") * self.pick.randrange(10)
        ]
        body = traffic.request(traffic.text("Why?"), system=f"{self.pick.randrange(2000)} {FILLER}")
        return self.pick.choice(CONVERSIONS)(body | {"messages": turns + body["messages"]})

    def post(self, act="", id="", raw=None):
        body = self.body()
        headers = {"authorization": f"Bearer {KEY}{self.pick.randrange(50)}", "x-act": act, "x-id": str(id)}
        return self.session.post(self.url + path_of(body), data=raw or json.dumps(body), headers=headers)

    async def metrics(self):
        async with self.session.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return Counter({" ".join((s.name, *s.labels.values())): s.value for f in families for s in f.samples})

    async def megabytes(self):
        return (await self.metrics())["process_resident_memory_bytes"] / 1e6

    async def check_idle(self):
        async with asyncio.timeout(PATIENCE_S):
            while self.upstream.open:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        assert not (await self.metrics())["reprefix_proxy_changes_total fault"], "our own code failed"

    async def whole(self, id="", raw=None):
        async with self.post(id=id, raw=raw) as reply:
            assert (reply.status, await reply.read()) == (200, REPLY)

    async def limited(self, id):
        async with self.post("limited", id) as reply:
            assert (reply.status, reply.headers["retry-after"]) == (429, "7")

    async def reset(self, id):
        async with self.post("reset", id) as reply:
            assert reply.status == 502

    async def cut(self, id):
        async with self.post("cut", id) as reply:
            with suppress(aiohttp.ClientPayloadError):
                await reply.read()
                raise AssertionError("a cut stream arrived as a whole one")

    async def stalled(self, id):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.3), self.post("stalled", id):
                raise AssertionError("a stall ended by itself")

    async def abandoned(self, id):
        async with self.post("held", id) as reply:
            assert await reply.content.readexactly(400) == REPLY[:400]

    async def read_slowly(self, id):
        async with self.post("flooded", id) as reply:
            await asyncio.sleep(0.5)
            size = sum([len(chunk) async for chunk in reply.content.iter_any()])
        assert size == len(REPLY) + FLOOD * len(PADDING)

    async def nested(self, id):
        depth = self.pick.choice((200, 900, 100_000))
        await self.whole(
            id, json.dumps(self.body())[:-1] + f', "tools": [{{"x": {"[" * depth}{"]" * depth}}}]}}'
        )

    async def garbled(self, id):
        await self.whole(id, json.dumps(self.body())[: self.pick.randrange(1, 6000)])

    async def oversized(self, id):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(self.url.rpartition(":")[2]))
        head = (
            f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: {MAX_BODY_BYTES + 1}\r\n\r\n"
        )
        writer.write(head.encode())
        assert b" 413 " in await reader.readline()
        writer.close()


@asynccontextmanager
async def soaking(seed, *options):
    upstream, app = Upstream(), web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", upstream.answer)
    async with (
        serving(app) as upstream_url,
        gateways.reprefix(upstream_url, *options) as (url, _),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        soak = Soak(upstream, session, url, random.Random(seed))
        yield soak
        await soak.check_idle()


async def in_parallel(count, work, clients=32):
    ids = iter(range(count))

    async def client():
        for id in ids:
            async with asyncio.timeout(PATIENCE_S):
                await work(id)

    await asyncio.gather(*(client() for _ in range(clients)))


async def mixed(seed, requests=5000):
    """Every kind of trouble at once, with every option on."""
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        async with soaking(seed, "--repair", "--keep-warm", "1", "--log", str(log)) as soak:
            troubles = ("limited", "reset", "cut", "stalled", "abandoned", "nested", "garbled", "oversized")
            acts = soak.pick.choices(("whole", "read_slowly", *troubles), (60, 0.4, *[5] * 8), k=requests)
            await in_parallel(requests, lambda id: getattr(soak, acts[id])(id))
            await soak.check_idle()
            assert set(soak.upstream.seen.values()) == {1}, "a request was repeated"
            megabytes = await soak.megabytes()
        assert KEY.encode() not in await asyncio.to_thread(log.read_bytes), "a key reached the log"
    print(f"{requests:,} requests each ended as it should, in {megabytes:.0f} MB: {dict(Counter(acts))}")


async def streams(seed, requests=1000):
    """All are open, each with its first event delivered, before any ends."""
    async with soaking(seed) as soak:
        before, start = await soak.megabytes(), time.perf_counter()
        async with asyncio.timeout(PATIENCE_S):
            replies = await asyncio.gather(*(soak.post("held") for _ in range(requests)))
            heads = await asyncio.gather(*(reply.content.readexactly(400) for reply in replies))
            assert soak.upstream.open == requests
            seconds, megabytes = time.perf_counter() - start, await soak.megabytes()
            await soak.whole()
            soak.upstream.finish.set()
            assert {head + await reply.read() for head, reply in zip(heads, replies, strict=True)} == {REPLY}
    print(
        f"{requests:,} streams open in {seconds:.1f} s, in {megabytes - before:.0f} MB more; all ended whole"
    )


async def memory(seed, requests=100_000):
    """Every request is new, so the state fills to its bounds and must then stay there."""
    async with soaking(seed) as soak:
        sizes = [await soak.megabytes()]
        for _ in range(10):
            await in_parallel(requests // 10, soak.whole)
            sizes.append(await soak.megabytes())
    print(f"MB after each {requests // 10:,} requests: {', '.join(f'{mb:.0f}' for mb in sizes)}")
    assert max(sizes[6:]) <= (1 + MOST_GROWTH) * max(sizes[:6]), "memory grew in the second half"


def main():
    parts = {part.__name__: part for part in (mixed, streams, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, each in turn")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for part in [parts[arguments.part]] if arguments.part else parts.values():
        asyncio.run(part(arguments.seed, *filter(None, [arguments.requests])))


if __name__ == "__main__":
    main()
