"""python -m benchmarks.serving reprefix=http://127.0.0.1:8000 vllm=http://127.0.0.1:8001 ...

The first server is compared with the fastest of the others. They take turns, on the same text.
"""

import asyncio
import json
import secrets
import time
from pathlib import Path
from random import Random
from statistics import median

import aiohttp
import click
from tokenizers import Tokenizer

from benchmarks.served import MODEL, PROSE
from benchmarks.serving.workloads import HEADLINE, WORKLOADS, Conversation, Workload
from reprefix.templates.hub import model_folder

WARM_UP = Workload(1, 200, 4, 1, 30, clients=4, output_tokens=8)


class Prose:
    def __init__(self, text: str, model: str, random: Random) -> None:
        self._tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
        self._tokens = self._tokenizer.encode(" ".join(text.split()), add_special_tokens=False).ids
        self._random = random

    def draw(self, tokens: int) -> str:
        """A passage that no cache has seen: it opens with a random label."""
        label = self._tokenizer.encode(f"{secrets.token_hex(3)}:", add_special_tokens=False).ids
        start = self._random.randrange(len(self._tokens) - tokens)
        return self._tokenizer.decode(label + self._tokens[start : start + tokens - len(label)])


async def complete(session: aiohttp.ClientSession, body: dict) -> str:
    text, usage = "", {}
    async with session.post("/v1/chat/completions", json=body) as response:
        if not response.ok:
            raise click.ClickException(f"{response.url}: {response.status} {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in chunk.get("choices", ()))
                usage = chunk.get("usage") or usage
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise click.ClickException(
            f"{response.url} did not give {body['max_tokens']} tokens: usage was {usage}"
        )
    return text


async def run(url: str, workload: Workload, conversations: list[Conversation]) -> float:
    """The seconds from the first request to the end of the last reply."""
    queue = iter(conversations)

    async def client() -> None:
        for conversation in queue:
            messages = [{"role": "system", "content": conversation.system}] if conversation.system else []
            for turn in conversation.turns:
                messages.append({"role": "user", "content": turn})
                messages.append(
                    {"role": "assistant", "content": await complete(session, body | {"messages": messages})}
                )

    # Some servers close a connection after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        async with session.get("/v1/models") as response:
            model = (await response.json())["data"][0]["id"]
        body = {
            "model": model,
            "max_tokens": workload.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | workload.options
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(workload.clients)))
        return time.perf_counter() - start


@click.command(help=__doc__)
@click.argument("servers", nargs=-1, required=True, metavar="NAME=URL...")
@click.option(
    "--workload", "-w", "names", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(HEADLINE)
)
@click.option("--repeat", default=3, help="Runs of each workload. The median is shown.")
@click.option("--tokenizer", default=MODEL, help="Measures out the prompts.")
@click.option(
    "--text", type=click.Path(exists=True, path_type=Path), help="Prose; by default Python's manual."
)
def main(servers: list[str], names: list[str], repeat: int, tokenizer: str, text: Path | None) -> None:
    urls = {name: url.removesuffix("/v1") for name, _, url in (server.partition("=") for server in servers)}
    random = Random(0)
    prose = Prose(text.read_text("utf-8-sig") if text else PROSE, tokenizer, random)
    for url in urls.values():
        asyncio.run(run(url, WARM_UP, WARM_UP.build(prose.draw, random)))
    click.echo(f"| Seconds | {' | '.join(urls)} | Over the fastest peer |\n{'|---' * (len(urls) + 2)}|")
    for name in names:
        workload = WORKLOADS[name]
        builds = [workload.build(prose.draw, random) for _ in range(repeat)]
        rounds = [[asyncio.run(run(url, workload, build)) for url in urls.values()] for build in builds]
        ours, *peers = seconds = [median(times) for times in zip(*rounds, strict=True)]
        ratio = f"{min(peers) / ours:.2f}x" if peers else ""
        click.echo(f"| {name} | {' | '.join(f'{value:.2f}' for value in seconds)} | {ratio} |")


if __name__ == "__main__":
    main()
