"""Real engines behind a real proxy: do prefixes hit, and does killing a replica under load lose a request?

python -m benchmarks.fleet [--model NAME] 'COMMAND' 'COMMAND'

Each COMMAND starts a replica, and gets --host and --port. The first one is killed.
"""

import argparse
import asyncio
import json
import os
import shlex
import signal
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp

from benchmarks import gateways

TOPICS = ("ants", "bees", "cats", "dogs")


class Fleet:
    def __init__(self, session, url, pids, model):
        self._session, self._url, self._pids, self._model = session, url, pids, model

    def _post(self, topic, question, key="key", **fields):
        system = f"{topic.title()} are the only subject here. " * 20
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": self._model, "messages": messages, "max_tokens": 1, "temperature": 0} | fields
        headers = {"Authorization": f"Bearer {key}"}
        return self._session.post(f"{self._url}/v1/chat/completions", json=body, headers=headers)

    async def hit_rate(self, question, key="key"):
        """Of one question on each topic."""
        read = total = 0
        for topic in TOPICS:
            async with self._post(topic, question, key) as reply:
                usage = (await reply.json())["usage"]
            read += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            total += usage["prompt_tokens"]
        return read / total

    async def kill_under_load(self, clients=8, each=4):
        """How the streams ended: "whole", "cut" after their first byte, or "lost" before it.

        "moved" counts those that the dead replica was sent and another answered.
        """
        ends, sent = Counter(whole=0, cut=0, lost=0), sum(await self.requests())

        async def client(number):
            for turn in range(each):
                question = f"Client {number} asks question {turn}. " * 10
                ends[await self._stream(TOPICS[number % len(TOPICS)], question)] += 1
                if ends.total() == clients:
                    os.kill(self._pids[0], signal.SIGKILL)

        await asyncio.gather(*map(client, range(clients)))
        return {**ends, "moved": int(sum(await self.requests()) - sent) - ends.total()}

    async def _stream(self, topic, question):
        text = b""
        try:
            async with self._post(topic, question, stream=True, max_tokens=4) as reply:
                reply.raise_for_status()
                async for chunk in reply.content.iter_any():
                    text += chunk
        except aiohttp.ClientError:
            return "cut" if text else "lost"
        return "whole" if b"[DONE]" in text else "cut"

    async def requests(self):
        """How many each replica was sent."""
        async with self._session.get(f"{self._url}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        return [
            float(line.split()[-1]) for line in lines if line.startswith("reprefix_proxy_replica_requests")
        ]


async def measure(commands, model):
    async with AsyncExitStack() as stack:
        starts = (gateways.running(command, "/health", {"OMP_NUM_THREADS": "1"}) for command in commands)
        urls, pids = zip(*await asyncio.gather(*map(stack.enter_async_context, starts)), strict=True)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        for url in urls:
            await _until_loaded(session, url)
        others = [word for url in urls[1:] for word in ("--upstream", url)]
        proxy, _ = await stack.enter_async_context(gateways.reprefix(urls[0], *others))
        fleet = Fleet(session, proxy, pids, model)
        return {
            "cold": await fleet.hit_rate("Why?"),
            "warm": await fleet.hit_rate("How?"),
            "requests": await fleet.requests(),
            "another tenant": await fleet.hit_rate("How?", key="other"),
            "killed under load": await fleet.kill_under_load(),
        }


async def _until_loaded(session, url):
    while True:
        async with session.get(f"{url}/health") as reply:
            if reply.ok:
                return
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", type=shlex.split)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    print(json.dumps(asyncio.run(measure(options.commands, options.model)), indent=2))
