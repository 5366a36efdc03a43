"""Four requests that show what a prefix cache gives, and how easily it is lost."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import product

import aiohttp
from aiohttp import web

from reprefix.errors import ModelError
from reprefix.formats import read_receipt
from reprefix.web.running import listen, serving

_WOODS = ("oak", "ash", "elm", "pine", "birch", "maple")
_PIECES = ("chair", "table", "bench", "shelf", "desk", "stool", "chest", "wardrobe")
_ROW = "{:<44}{:>8}{:>8}{:>14}"


@dataclass(frozen=True, slots=True)
class _Result:
    prompt_tokens: int
    reused_tokens: int
    seconds: float


async def demonstrate(app: web.Application, model: str, say: Callable[[str], None]) -> None:
    catalogue = _catalogue()
    clock = f"It is {datetime.now().astimezone():%H:%M:%S on %d %B %Y}."
    steps = {
        "1. A cold request": (catalogue, "What does the oak desk cost?"),
        "2. Another question, same catalogue": (catalogue, "Is the elm bench in stock?"),
        "3. A timestamp at the top": (f"{clock}\n{catalogue}", "When would a pine shelf arrive?"),
        "4. The timestamp moved to the end": (catalogue, f"{clock}\nWhen would a pine shelf arrive?"),
    }
    say("\nA shop's assistant has its catalogue in the system prompt.\n")
    say(_ROW.format("", "prompt", "reused", "first token"))
    results = []
    async with serving(app, listen("127.0.0.1", 0)) as url, aiohttp.ClientSession(url) as session:
        for title, (system, question) in steps.items():
            results.append(result := await _ask(session, model, system, question))
            tokens = f"{result.prompt_tokens:,}", f"{result.reused_tokens:,}"
            say(_ROW.format(title, *tokens, f"{result.seconds * 1000:,.0f} ms"))
    cold, hit, broken, mended = (result.seconds for result in results)
    say(f"\nThe hit started {cold / hit:.0f} times sooner than the cold request.")
    say(
        f"Reuse ends at the first token that differs, so moving the clock gained {broken / mended:.0f} times."
    )


async def _ask(session: aiohttp.ClientSession, model: str, system: str, question: str) -> _Result:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "max_tokens": 1}
    start = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        receipt = read_receipt(await response.json())
    if receipt.usage is None:
        raise ModelError(f"the demo cannot run on {model}: {receipt.error}")
    return _Result(receipt.usage.prompt, receipt.usage.read or 0, time.perf_counter() - start)


def _catalogue() -> str:
    lines = (
        f"The {wood} {piece} costs {40 + 17 * number % 300} euros. We have {number * 7 % 10} in stock, "
        f"and deliver in {2 + number % 5} days."
        for number, (wood, piece) in enumerate(product(_WOODS, _PIECES))
    )
    return "\n".join(["You answer questions for a furniture shop, from this catalogue.", *lines])
