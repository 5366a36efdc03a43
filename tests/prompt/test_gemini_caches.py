import asyncio
from datetime import UTC, datetime

import pytest
from aiohttp import web
from google import genai

from benchmarks.mock.server import Clock, serving
from reprefix import Prompt
from reprefix.prompt import GeminiCaches
from tests.prompt.material import POLICY, TOOLS

MODEL = "gemini-2.5-flash"
PROMPT = Prompt(POLICY, tools=TOOLS)


class Gemini:
    """The cachedContents API as recorded, on a clock that the test moves."""

    def __init__(self):
        self.clock, self.caches, self.calls, self.generated = Clock(), {}, [], []

    async def answer(self, request):
        name = request.path.split("/", 2)[2]
        body = await request.json() if request.body_exists else {}
        self.caches = {name: cache for name, cache in self.caches.items() if cache["ends"] > self.clock()}
        if name.endswith(":generateContent"):
            self.generated.append(body)
            if "cachedContent" in body and body.keys() & {"systemInstruction", "tools", "toolConfig"}:
                return refusal(
                    400, "CachedContent can not be used with system_instruction, tools or tool_config"
                )
            known = body.get("cachedContent") in (None, *self.caches)
            return web.json_response({"candidates": []}) if known else refusal(403, "CachedContent not found")
        self.calls.append(request.method)
        if request.method == "GET":
            return web.json_response({"cachedContents": list(map(self.describe, self.caches))})
        if request.method == "POST":
            if len(str(body)) < 8000:
                return refusal(
                    400, "Cached content is too small. total_token_count=9, min_total_token_count=2048"
                )
            name = f"cachedContents/{len(self.calls)}"
            self.caches[name] = body
        if name not in self.caches:
            return refusal(403, "CachedContent not found (or permission denied)")
        self.caches[name]["ends"] = self.clock() + float(body["ttl"].removesuffix("s"))
        return web.json_response(self.describe(name))

    def describe(self, name):
        ends = datetime.fromtimestamp(self.caches[name]["ends"], UTC).isoformat()
        return {"name": name, "displayName": self.caches[name]["displayName"], "expireTime": ends}

    async def ask(self, caches, prompt=PROMPT, model=MODEL, **options):
        """Generate, and give the calls that it took to have the cache."""
        start, generate = len(self.calls), self.client.models.generate_content
        await asyncio.to_thread(lambda: generate(**caches.request(prompt.user("Why?"), model, **options)))
        return self.calls[start:]

    def new_process(self):
        return GeminiCaches(self.client, ttl_s=600, clock=self.clock)


def refusal(status, message):
    return web.json_response({"error": {"code": status, "message": message}}, status=status)


@pytest.fixture
async def gemini():
    gemini, app = Gemini(), web.Application()
    app.router.add_route("*", "/{path:.*}", gemini.answer)
    async with serving(app) as url:
        with genai.Client(api_key="key", http_options={"base_url": url}) as gemini.client:
            yield gemini


async def test_a_cache_is_created_reused_renewed_and_replaced(gemini):
    caches = gemini.new_process()
    assert await gemini.ask(caches, temperature=0.5) == ["GET", "POST"]
    assert "Rule 1" not in str(gemini.generated)
    assert gemini.generated[0]["generationConfig"] == {"temperature": 0.5}
    assert await gemini.ask(caches) == []
    assert await gemini.ask(gemini.new_process()) == ["GET"]
    gemini.clock.now += 400
    assert await gemini.ask(caches) == ["PATCH"]
    gemini.clock.now += 601
    assert (await gemini.ask(caches))[-1] == "POST"
    assert await gemini.ask(caches, Prompt(POLICY + " Changed.")) == ["GET", "POST"]


async def test_customers_share_a_cache_that_holds_none_of_their_text(gemini):
    caches = gemini.new_process()
    for name in ("Annabel", "Bartholomew"):
        await gemini.ask(caches, PROMPT.for_customer(name))
        assert name in str(gemini.generated[-1]["contents"])
    assert len(gemini.caches) == 1
    assert "Annabel" not in str(gemini.caches)


async def test_the_prompt_goes_whole_where_no_cache_can_hold_it(gemini):
    caches, short = gemini.new_process(), Prompt("Be brief.", customer="Annabel")
    assert [await gemini.ask(caches, short) for _ in range(2)] == [["GET", "POST"], []]
    assert await gemini.ask(caches, model="gemini-4-pro") == []
    assert all("systemInstruction" in body for body in gemini.generated)
    assert "Annabel" in str(gemini.generated[0])


async def test_a_cache_deleted_elsewhere_is_made_again_after_forget(gemini):
    await gemini.ask(caches := gemini.new_process())
    gemini.caches.clear()
    caches.forget()
    assert await gemini.ask(caches) == ["GET", "POST"]
