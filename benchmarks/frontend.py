"""What each API costs: parsing and rendering a long conversation, and a burst of streams on one prompt.

python -m benchmarks.frontend [prompts] [bursts]
"""

import asyncio
import secrets
import sys
import time
from statistics import median

import aiohttp

from benchmarks.served import MODEL, PROSE, served
from reprefix.formats import Meter, encode
from reprefix.formats.serving import APIS
from reprefix.templates.hub import model_folder
from reprefix.templates.template import Template
from reprefix.web.limits import decode_document

PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": f"/v1beta/models/{MODEL}:streamGenerateContent?alt=sse",
}
STREAMS, STREAM_TOKENS = 16, 32


def bodies(texts: list[str]) -> dict[str, dict]:
    """One conversation in each format. Anthropic's has as many markers as it may."""
    said = [("assistant" if n % 2 else "user", text) for n, text in enumerate(texts)]
    plain = [{"role": role, "content": text} for role, text in said]
    marked = [
        {"role": role, "content": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]}
        for role, text in said[-4:]
    ]
    contents = [
        {"role": role.replace("assistant", "model"), "parts": [{"text": text}]} for role, text in said
    ]
    greedy = {"temperature": 0, "ignore_eos": True}
    common = {"model": MODEL, "stream": True} | greedy
    usage = {"stream_options": {"include_usage": True}}
    return {
        "chat": common | usage | {"messages": plain, "max_tokens": STREAM_TOKENS},
        "responses": common | {"input": plain, "max_output_tokens": STREAM_TOKENS},
        "anthropic": common | {"messages": plain[:-4] + marked, "max_tokens": STREAM_TOKENS},
        "gemini": {"contents": contents, "generationConfig": greedy | {"maxOutputTokens": STREAM_TOKENS}},
    }


def time_prompts() -> None:
    template = Template(model_folder(MODEL))
    for turns, size in ((1, 27_500), (41, 640), (401, 640)):
        for name, body in bodies([PROSE[n * size : (n + 1) * size] for n in range(turns)]).items():
            raw, times = encode(body), []
            for _ in range(21):
                start = time.perf_counter()
                rendered = template.render(APIS[name].read(decode_document(raw), PATHS[name]))
                times.append(time.perf_counter() - start)
            tokens = len(rendered.tokens)
            print(f"{name:<10} {turns:>3} turns, {tokens:>6,} tokens: {1000 * median(times):.1f} ms")


async def burst(session: aiohttp.ClientSession, name: str) -> float:
    """The seconds for all streams, on a prompt of 2,000 tokens that starts cold."""
    document = f"{secrets.token_hex(4)} {PROSE[:8000]}"

    async def stream(number: int) -> None:
        question = PROSE[10_000 + 180 * number :][:180]
        async with session.post(PATHS[name], json=bodies([document, "Yes?", question])[name]) as response:
            (meter := Meter()).feed(await response.read())
        assert meter.receipt.output_tokens == STREAM_TOKENS

    start = time.perf_counter()
    await asyncio.gather(*map(stream, range(STREAMS)))
    return time.perf_counter() - start


async def time_bursts(url: str) -> None:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await burst(session, "chat")
        rounds = [{name: await burst(session, name) for name in PATHS} for _ in range(3)]
    for name in PATHS:
        print(f"{name:<10} {STREAMS} streams: {median(each[name] for each in rounds):.2f} s")


def main() -> None:
    parts = sys.argv[1:] or ["prompts", "bursts"]
    if "prompts" in parts:
        time_prompts()
    if "bursts" in parts:
        with served() as server:
            asyncio.run(time_bursts(server.url))


if __name__ == "__main__":
    main()
