"""Scripted replicas, a proxy in this process, and a real Redis."""

import asyncio
import gzip
import json
import shutil
import socket
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mock.server import serving
from reprefix.proxy.app import build_app
from reprefix.proxy.forwarding import Options
from reprefix.proxy.launch import launch


def chat(topic, *turns, model="local", **fields):
    messages = [{"role": "system", "content": f"All about {topic}. " * 500}]
    messages += [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns or "?")
    ]
    return {"model": model, "messages": messages, **fields}


async def until(condition):
    """`condition` is an async function. pytest-timeout bounds the wait."""
    while not await condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Replica:
    """Answers with its own name. `fault` is a status, or where it fails: "headers", "midway" or "hang"."""

    def __init__(self, name):
        self.name, self.url = name, None
        self.fault, self.healthy, self.refuses_salt = None, True, False
        self.bodies, self.stored = [], set()
        self.gate = asyncio.Event()
        self.gate.set()

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self.answer)
        return app

    async def answer(self, request):
        if self.fault == "hang":
            await asyncio.Event().wait()
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        body = await request.json() if request.body_exists else {}
        self.bodies.append(body)
        await self.gate.wait()
        if self.refuses_salt and "cache_salt" in body:
            return self.reply({"error": "cache_salt: extra inputs are not permitted"}, 422)
        if isinstance(self.fault, int):
            return self.reply({}, self.fault)
        if self.fault:
            return await self.break_off(request)
        return await self.remember(request, body)

    async def break_off(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if self.fault == "midway":
            await response.write(b"data: {}\n\n")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    async def remember(self, request, body):
        named = body.get("previous_response_id") or body.get("cachedContent")
        named = named or (request.method != "POST" and request.path.rpartition("/")[2])
        if named and named.rpartition("/")[2] not in self.stored:
            return self.reply({}, 404)
        self.stored.add(made := f"resp_{self.name}{len(self.bodies)}")
        if request.path.endswith("cachedContents"):
            zipped = gzip.compress(
                json.dumps({"name": f"cachedContents/{made}", "replica": self.name}).encode()
            )
            return web.Response(
                body=zipped, headers={"Content-Encoding": "gzip"}, content_type="application/json"
            )
        if not body.get("stream"):
            return self.reply({"id": made})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        event = f"data: {json.dumps({'id': made, 'replica': self.name})}\n\n".encode()
        for piece in (event[:12], event[12:]):
            await response.write(piece)
            await asyncio.sleep(0.01)
        return response

    def reply(self, document, status=200):
        return web.json_response(document | {"replica": self.name}, status=status)


class Client:
    def __init__(self, session, url, proxy=None):
        self.session, self.url, self.proxy = session, url, proxy

    async def send(self, body, path="/v1/chat/completions", key="key", method="POST"):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        async with self.session.request(method, self.url + path, json=body, headers=headers) as reply:
            return json.loads((await reply.text()).removeprefix("data:")) | {"status": reply.status}

    async def where(self, body, *args, **options):
        reply = await self.send(body, *args, **options)
        assert reply["status"] == 200, reply
        return reply["replica"]

    async def metric(self, name):
        async with self.session.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return [
            each.value
            for family in families
            for each in family.samples
            if each.name == f"reprefix_proxy_{name}"
        ]

    async def shows(self, name, values):
        async def shown():
            return await self.metric(name) == values

        await until(shown)


class Yard(AsyncExitStack):
    """Starts things, and stops them at the end of the test."""

    async def replicas(self, count):
        replicas = [Replica(name) for name in "abcdefgh"[:count]]
        for replica in replicas:
            replica.url = await self.enter_async_context(serving(replica.app()))
        return {replica.name: replica for replica in replicas}

    async def proxy(self, upstreams, state=None, **options):
        urls = [getattr(each, "url", each) for each in upstreams]
        proxy = await self.enter_async_context(launch(urls, Options(**options), None, print, state))
        return await self.client(
            await self.enter_async_context(serving(build_app(nullcontext(proxy)))), proxy
        )

    async def client(self, url, proxy=None):
        return Client(await self.enter_async_context(aiohttp.ClientSession()), url, proxy)


@asynccontextmanager
async def redis_server(port):
    """Gives its URL. It keeps nothing on disk."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    assert program, "these tests need redis-server or valkey-server"
    options = ("--bind", "127.0.0.1", "--port", str(port), "--save", "")
    process = await asyncio.create_subprocess_exec(program, *options, stdout=asyncio.subprocess.PIPE)
    try:
        await process.stdout.readuntil(b"Ready to accept")
        yield f"redis://127.0.0.1:{port}"
    finally:
        process.kill()
        await process.communicate()
