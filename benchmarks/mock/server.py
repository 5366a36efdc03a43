"""The mock on a loopback port."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from aiohttp import web

from benchmarks.mock import anthropic, openai
from benchmarks.mock.ledger import RefusedError


class Clock:
    """A clock that moves only when it is set."""

    def __init__(self, now=1_798_900_000.0):
        self.now = now

    def __call__(self):
        return self.now


class Provider:
    """`latency_s` is real time, from a request to the start of its response. Expiry follows `clock`."""

    def __init__(self, clock=time.time, latency_s=0.0):
        self.clock, self.latency_s = clock, latency_s
        self.entries, self.bills, self.refusals = {}, [], []
        self.last_body = None

    @property
    def cost(self):
        return sum(bill.cost for bill in self.bills)

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/{api:messages|chat/completions|responses}", self.answer)
        return app

    async def answer(self, request):
        vendor = anthropic if request.match_info["api"] == "messages" else openai
        key = request.headers.get("x-api-key") or request.headers.get("Authorization")
        body = self.last_body = json.loads(await request.read())
        try:
            bill = vendor.bill(body, key, self.entries, self.clock())
        except RefusedError as refusal:
            self.refusals.append(str(refusal))
            return web.json_response(vendor.error(str(refusal)), status=400)
        self.bills.append(bill)
        await asyncio.sleep(self.latency_s)
        self.entries.update(bill.entries)
        document, events = vendor.reply(body, bill)
        if not body.get("stream"):
            return web.json_response(document)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await response.write(event.encode())
        return response


@asynccontextmanager
async def serving(app, **options):
    """Run an aiohttp app on a free loopback port, and yield its URL."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1, **options)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
