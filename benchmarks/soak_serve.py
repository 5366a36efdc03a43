"""Thousands of mixed requests, rude ones among them, against `reprefix serve` with a tight cache.

It fails unless every request gets a fitting answer in time, every page can be used again, memory is flat, and
sampled answers equal those of a cold cache.

python -m benchmarks.soak_serve [--requests N] [--clients N]
"""

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter

import aiohttp

from benchmarks.served import MODEL, Served, served

GEMINI = f"/v1beta/models/{MODEL}"
TOPICS = ("rivers", "bread", "chess", "trains", "bees", "glass", "tides", "maps")
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
PATIENCE_S = 120
MAX_GROWTH_BYTES = 64 * 2**20
TIE = 0.25  # log probabilities this close may swap places through rounding


class Soak:
    def __init__(self, session: aiohttp.ClientSession, port: int) -> None:
        self.session, self.port = session, port
        self.dice = random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.samples: list[tuple[dict, list[dict]]] = []

    def prompt(self) -> tuple[str, str]:
        topic, number = self.dice.choice(TOPICS), self.dice.randrange(50)
        return (
            f"You know all about {topic}, and answer briefly. " * 8,
            f"Tell me fact {number} about {topic}.",
        )

    def chat_body(self, **fields) -> dict:
        system, question = self.prompt()
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return {"model": MODEL, "messages": messages, "max_tokens": 3, "temperature": 0} | fields

    async def post(self, path: str, body: dict | bytes, *statuses: int, key: str = "") -> bytes:
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"x-api-key": key or self.dice.choice("abc")}
        async with self.session.post(path, data=data, headers=headers) as response:
            reply = await response.read()
        assert response.status in (statuses or (200,)), (path, response.status, reply[:300])
        return reply

    async def raw(self, body: str, length: int = 0) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        writer.write(f"{head}content-length: {length or len(body)}\r\n\r\n{body}".encode())
        return reader, writer

    async def scores(self, body: dict, key: str = "") -> list[dict]:
        reply = json.loads(await self.post("/v1/chat/completions", body, key=key))
        return (reply["choices"][0]["logprobs"] or {"content": []})["content"]

    async def chat(self) -> None:
        body = self.chat_body(logprobs=True, top_logprobs=2)
        self.samples.append((body, await self.scores(body)))

    async def samples_streamed(self) -> None:
        reply = await self.post("/v1/chat/completions", self.chat_body(stream=True, n=2, temperature=1))
        assert reply.endswith(b"[DONE]\n\n")

    async def crowding(self) -> None:
        """Its samples outgrow the cache together, so that some are preempted."""
        body = self.chat_body(n=8, max_tokens=150, ignore_eos=True, temperature=1)
        assert json.loads(await self.post("/v1/chat/completions", body))["usage"]["completion_tokens"] == 1200

    async def anthropic(self) -> None:
        system, question = self.prompt()
        marked = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        body = self.chat_body(system=marked, messages=[{"role": "user", "content": question}], stream=True)
        assert b"message_stop" in await self.post("/v1/messages", body)

    async def responses(self) -> None:
        system, question = self.prompt()
        form = {"format": {"type": "json_schema", "name": "word", "schema": SCHEMA}}
        body = {
            "model": MODEL,
            "instructions": system,
            "input": question,
            "max_output_tokens": 4,
            "text": form,
        }
        await self.post("/v1/responses", body)

    async def named_cache(self) -> None:
        document, question = ({"contents": [{"parts": [{"text": text}]}]} for text in self.prompt())
        made = await self.post(
            "/v1beta/cachedContents", document | {"model": MODEL, "ttl": "2s"}, 200, 400, key="d"
        )
        body = question | {
            "cachedContent": json.loads(made).get("name"),
            "generationConfig": {"maxOutputTokens": 2},
        }
        await self.post(f"{GEMINI}:generateContent", body, 200, 403, key="d")

    async def disconnect(self) -> None:
        body = self.chat_body(max_tokens=500, ignore_eos=True, stream=self.dice.random() < 0.5)
        _, writer = await self.raw(json.dumps(body))
        await asyncio.sleep(self.dice.random() * 0.3)
        writer.transport.abort()

    async def slow_reader(self) -> None:
        reader, writer = await self.raw(json.dumps(self.chat_body(stream=True)))
        reply = b""
        while chunk := await reader.read(100):
            reply += chunk
            await asyncio.sleep(0.02)
        writer.close()
        assert b"[DONE]" in reply

    async def oversized(self) -> None:
        reader, writer = await self.raw("{", length=2**30)
        assert b" 413 " in await reader.readline()
        writer.transport.abort()

    async def malformed(self) -> None:
        too_long = json.dumps(self.chat_body(messages=[{"role": "user", "content": "word " * 3000}])).encode()
        body = self.dice.choice([b'{"messages": ' + b"[" * 100_000, b"\xff{", b'{"model": 1}', too_long])
        await self.post(self.dice.choice(["/v1/chat/completions", "/v1/messages"]), body, 400)

    async def run(self, requests: int, clients: int) -> None:
        polite = [self.chat, self.samples_streamed, self.anthropic, self.responses, self.named_cache]
        rude = [self.disconnect, self.slow_reader, self.oversized, self.malformed]
        kinds = iter(self.dice.choices([*(polite + rude) * 50, self.crowding], k=requests))

        async def client() -> None:
            for kind in kinds:
                await asyncio.wait_for(kind(), PATIENCE_S)
                self.outcomes[kind.__name__] += 1

        await asyncio.gather(*(client() for _ in range(clients)))

    async def gauge(self, name: str) -> int:
        async with self.session.get("/metrics") as response:
            return int(float(re.search(rf"^reprefix_{name} (.+)$", await response.text(), re.MULTILINE)[1]))

    async def check_pages(self, capacity_tokens: int) -> None:
        """A request as large as the cache can run only if no page has leaked."""
        await asyncio.sleep(1)
        assert await self.gauge("requests_running") == await self.gauge("requests_waiting") == 0
        body = {"model": MODEL, "prompt": [100] * (capacity_tokens - 2), "max_tokens": 1}
        await asyncio.wait_for(self.post("/v1/completions", body, key="whole"), PATIENCE_S)
        assert await self.gauge("pages_leased") == 0

    async def check_answers(self) -> int:
        chosen = self.dice.sample(self.samples, min(20, len(self.samples)))
        for number, (body, warm) in enumerate(chosen):
            for soaked, cold in zip(warm, await self.scores(body, key=f"cold{number}"), strict=False):
                assert abs(soaked["logprob"] - cold["logprob"]) < TIE, (soaked, cold)
                if soaked["token"] != cold["token"]:
                    assert cold["logprob"] - cold["top_logprobs"][1]["logprob"] < TIE, (soaked, cold)
                    break
        return len(chosen)


async def soak(server: Served, requests: int, clients: int) -> None:
    start, memory = time.monotonic(), []
    async with aiohttp.ClientSession(server.url) as session:
        traffic = Soak(session, int(server.url.rpartition(":")[2]))
        for _ in range(4):
            await traffic.run(requests // 4, clients)
            memory.append(server.resident_bytes)
        print(f"{time.monotonic() - start:.0f} s for {dict(traffic.outcomes)}")
        for name in ("tokens_evicted_total", "preemptions_total"):
            print(f"{name}: {await traffic.gauge(name):,}")
        assert await traffic.gauge("preemptions_total") or not traffic.outcomes["crowding"]
        print("resident MiB after each quarter:", [size // 2**20 for size in memory])
        assert memory[-1] - memory[0] < MAX_GROWTH_BYTES
        print(f"{await traffic.check_answers()} sampled answers equal cold ones")
        await traffic.check_pages(server.capacity_tokens)
        print(f"a prompt that needs the whole cache of {server.capacity_tokens:,} tokens ran")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--clients", type=int, default=24)
    options = parser.parse_args()
    with served(MODEL, "--cache-memory", "32MiB") as server:
        asyncio.run(soak(server, options.requests, options.clients))


if __name__ == "__main__":
    main()
