"""What a newcomer meets: the start, a cold and a second request through the OpenAI SDK, and memory.

python -m benchmarks.first_token [MODEL]
"""

import secrets
import sys
import time
from statistics import median

from openai import OpenAI

from benchmarks.served import MODEL, PROSE, served

BUDGET_MIB = 256
QUESTIONS = ("What is this text about?", "Name one rule that it states.")


def ask(client: OpenAI, model: str, document: str, question: str) -> tuple[float, int]:
    """The seconds until the first text arrives, and the prompt's tokens."""
    messages = [{"role": "system", "content": document}, {"role": "user", "content": question}]
    start, waits = time.perf_counter(), []
    for chunk in client.chat.completions.create(
        model=model, messages=messages, max_tokens=4, stream=True, stream_options={"include_usage": True}
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            waits.append(time.perf_counter() - start)
    return waits[0], chunk.usage.prompt_tokens


def main(model: str = MODEL) -> None:
    with (
        served(model, "--cache-memory", f"{BUDGET_MIB}MiB") as server,
        OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        print(f"ready after {server.ready_s:.1f} s, with {server.resident_bytes >> 20} MiB resident")
        most = 0
        for characters in (4_000, 8_000, 24_000):
            documents = [f"{secrets.token_hex(4)} {PROSE[:characters]}" for _ in range(3)]
            pairs = [[ask(client, model, each, question) for question in QUESTIONS] for each in documents]
            cold, hit = (median(seconds for seconds, _ in column) for column in zip(*pairs, strict=True))
            print(f"{pairs[0][0][1]:,} tokens: cold {cold:.3f} s, second {hit:.3f} s, {cold / hit:.0f}x")
            most = max(most, server.resident_bytes)
        print(f"{most >> 20} MiB resident with a full cache of {BUDGET_MIB} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
