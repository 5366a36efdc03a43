"""One help desk's prompt, as it is often first written and as `Prompt` builds it, on `reprefix serve`.

python -m benchmarks.design [--model NAME] [--data FOLDER]
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from openai import AsyncOpenAI

from benchmarks.gateways import running
from reprefix import Prompt

INSTRUCTIONS = "You answer questions about the document below. Be brief."
CUSTOMERS = ("Ann", "Bob", "Cai")
QUESTIONS = ("Who may be a senator?", "How long do they serve?", "Who presides?", "Who sets their pay?")
REPLY = "The document answers this in its first article."  # fixed, so that both designs send the same words


def before(document, customer, now, turn):
    system = f"It is {now:%Y-%m-%d %H:%M:%S}. You are helping {customer}.\n{INSTRUCTIONS}\n{document}"
    messages = [{"role": "system", "content": system}]
    for question in QUESTIONS[:turn]:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": REPLY}]
    return [*messages, {"role": "user", "content": QUESTIONS[turn]}]


def after(document, customer, now, turn):
    chat = Prompt(INSTRUCTIONS, documents=document, customer={"name": customer})
    for earlier in range(turn):
        then = now - timedelta(minutes=turn - earlier)
        chat = chat.user(QUESTIONS[earlier], context={"time": then}).assistant(REPLY)
    return chat.user(QUESTIONS[turn], context={"time": now}).openai_chat("")["messages"]


async def measure(url, model, design, document):
    """The hit rate, and each request's seconds to its first token. Its own key gives it a cold cache."""
    start, read, total, waits = datetime(2027, 1, 4, 9, tzinfo=UTC), 0, 0, []
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=design.__name__) as client:
        for turn in range(len(QUESTIONS)):
            for number, customer in enumerate(CUSTOMERS):
                messages = design(document, customer, start + timedelta(minutes=turn, seconds=number), turn)
                sent = time.perf_counter()
                reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=1)
                waits.append(time.perf_counter() - sent)
                read += reply.usage.prompt_tokens_details.cached_tokens
                total += reply.usage.prompt_tokens
    return read / total, total, waits


async def report(model, document):
    async with running((sys.executable, "-m", "reprefix", "serve", model), "/health") as (url, _):
        print("design  hit rate  prompt tokens  median first token  all requests")
        for design in (before, after):
            hit_rate, total, waits = await measure(url, model, design, document)
            times = f"{1000 * statistics.median(waits):15.0f} ms  {sum(waits):10.1f} s"
            print(f"{design.__name__:6}  {hit_rate:8.3f}  {total:13,}  {times}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("REPREFIX_TEST_DATA", ""), "data"))
    options = parser.parse_args()
    text = (options.data / "documents/us-constitution.txt").read_text(encoding="utf-8")
    asyncio.run(report(options.model, text[:8000]))
