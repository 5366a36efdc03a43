"""Plays traffic against the mock, directly or through a gateway, on a clock that skips the pauses."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby

import aiohttp

from benchmarks.mock.server import Clock, Provider, serving
from reprefix.proxy.app import build_app
from reprefix.proxy.forwarding import Options, Proxy
from reprefix.proxy.upstream import Origin, open_session

BURST_LATENCY_S = 0.05


def path_of(body):
    if "input" in body:
        return "/v1/responses"
    return "/v1/chat/completions" if body["model"].startswith("gpt") else "/v1/messages"


@dataclass
class Rig:
    provider: Provider
    session: aiohttp.ClientSession
    url: str
    proxy: Proxy | None = None
    burst_latency_s: float = BURST_LATENCY_S

    async def post(self, body, key="key"):
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        async with self.session.post(
            self.url + path_of(body), data=json.dumps(body), headers=headers
        ) as reply:
            text = await reply.text()
            assert reply.status == 200, text

    async def wait(self, seconds):
        """Let time pass, stopping wherever a ping is due."""
        clock, keep_warm = self.provider.clock, self.proxy and self.proxy.keep_warm
        end = clock.now + seconds
        while keep_warm and keep_warm.schedule.next_due <= end:
            clock.now = max(clock.now, keep_warm.schedule.next_due)
            await keep_warm.ping_due()
        clock.now = end

    async def play(self, calls, convert=lambda body: body, key="key"):
        """The cost of these calls, and of any pings among them, in plain tokens."""
        start, cost = self.provider.clock.now, self.provider.cost
        for time, group in groupby(calls, key=lambda call: call.time):
            await self.wait(start + time - self.provider.clock.now)
            bodies = [convert(call.body) for call in group]
            self.provider.latency_s = self.burst_latency_s if len(bodies) > 1 else 0
            await asyncio.gather(*(self.post(body, key) for body in bodies))
        return self.provider.cost - cost


@asynccontextmanager
async def direct():
    provider = Provider(Clock())
    async with serving(provider.app()) as url, aiohttp.ClientSession() as session:
        yield Rig(provider, session, url)


@asynccontextmanager
async def proxy_to(url, log=None, clock=None, **options):
    """A proxy in this process. Yields it and its URL."""
    async with AsyncExitStack() as stack:
        upstream = Origin(await stack.enter_async_context(open_session()), url)
        proxy = Proxy(upstream, Options(**options), log, clock=clock or Clock())
        yield proxy, await stack.enter_async_context(serving(build_app(nullcontext(proxy))))


@asynccontextmanager
async def proxied(log=None, **options):
    async with direct() as rig, proxy_to(rig.url, log, rig.provider.clock, **options) as (proxy, url):
        yield Rig(rig.provider, rig.session, url, proxy)
