"""Small fixtures of our own, an upstream that follows a script, and what a patch may change."""

import json
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from benchmarks.mock.rig import proxy_to
from benchmarks.mock.server import serving
from benchmarks.shapes import Shapes
from benchmarks.traffic import Call, request, text

WORDS = [
    "harbor",
    "lantern",
    "meadow",
    "copper",
    "signal",
    "winter",
    "orchard",
    "ledger",
    "thread",
    "compass",
    "marble",
    "river",
]
USAGE = {"type": "message", "usage": {"input_tokens": 9, "cache_read_input_tokens": 0, "output_tokens": 1}}
CACHE_FIELDS = {"cache_control", "prompt_cache_breakpoint", "prompt_cache_options", "prompt_cache_key"}


def prose(tokens, seed=0):
    pick = random.Random(seed)
    sentences = (" ".join(pick.choices(WORDS, k=9)).capitalize() + "." for _ in range(tokens // 12))
    return " ".join(sentences)[: 4 * tokens]


def ask(question="Why?", seed=0, **fields):
    return request(text(question), system=prose(3000, seed), **fields)


def conversation(pauses_s, turn_tokens=100, seed=0):
    calls, body, time = [], ask(seed=seed), 0.0
    for turn, pause_s in enumerate([0, *pauses_s]):
        calls.append(Call(time := time + pause_s, body))
        said = [
            {"role": role, "content": [text(prose(turn_tokens, f"{seed} {turn}"))]}
            for role in ("assistant", "user")
        ]
        body = body | {"messages": body["messages"] + said}
    return calls


def workloads(seed=0):
    schema = {"type": "object", "properties": {"reason": {"type": "string"}, "answer": {"type": "string"}}}
    tools = [
        {"function": {"name": word, "description": prose(120, word), "parameters": schema}} for word in WORDS
    ]
    return Shapes([{"tools": tools, "messages": _chat(n)} for n in range(30)], prose(20_000), seed)


def _chat(seed):
    messages = [{"role": "system", "content": prose(1800, "policy")}]
    for turn in range(3 + seed % 5):
        call = {"id": f"call_{turn}", "function": {"name": "ledger", "arguments": '{"reason": "look"}'}}
        messages += [
            {"role": "user", "content": prose(40, f"ask {seed} {turn}")},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": prose(300, f"found {seed} {turn}")},
            {"role": "assistant", "content": prose(80, f"say {seed} {turn}")},
        ]
    return messages


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


@dataclass
class Scripted:
    proxy: object
    session: aiohttp.ClientSession
    url: str
    seen: list

    def post(self, body, path="/v1/messages", key="key", **headers):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.session.post(self.url + path, data=raw, headers={"x-api-key": key, **headers})

    async def send(self, body, path="/v1/messages", **options):
        async with self.post(body, path, **options) as reply:
            return reply.status, await reply.read()


async def succeed(request):
    return web.json_response(USAGE)


@asynccontextmanager
async def scripted(answer=succeed, **options):
    """A proxy in front of `answer`. `seen` lists what reached it."""
    seen = []

    async def record(request):
        seen.append(Seen(request.method, request.raw_path, request.headers, await request.read()))
        return await answer(request)

    app = web.Application(client_max_size=2**28, handler_args={"auto_decompress": False})
    app.router.add_route("*", "/{path:.*}", record)
    client = aiohttp.ClientSession(auto_decompress=False, connector=aiohttp.TCPConnector(limit=0))
    async with client, serving(app) as upstream, proxy_to(upstream, **options) as (proxy, url):
        yield Scripted(proxy, client, url, seen)


def metric(proxy, name, **labels):
    return proxy.accounts.registry.get_sample_value(f"reprefix_proxy_{name}", labels) or 0


def only_cache_fields_added(original, sent):
    """Whether `sent` is `original` in the same order, plus cache fields and the blocks that carry them."""
    if isinstance(original, str) and isinstance(sent, list) and len(sent) == 1:
        if "role" in sent[0]:
            return sent[0]["role"] == "user" and only_cache_fields_added(original, sent[0]["content"])
        return sent[0].keys() - CACHE_FIELDS == {"type", "text"} and sent[0]["text"] == original
    if isinstance(original, list) and isinstance(sent, list):
        if len(sent) > len(original):
            original, sent = ([x for x in each if "cachePoint" not in x] for each in (original, sent))
        return len(original) == len(sent) and all(map(only_cache_fields_added, original, sent))
    if not (isinstance(original, dict) and isinstance(sent, dict)):
        return type(original) is type(sent) and original == sent
    kept = [name for name in sent if name in original or name not in CACHE_FIELDS]
    given = [name for name in original if original[name] is not None or name not in CACHE_FIELDS]
    return kept == list(original) and all(
        original[name].items() <= sent[name].items()
        if name == "prompt_cache_options"
        else only_cache_fields_added(original[name], sent[name])
        for name in given
    )
