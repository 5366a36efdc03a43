"""A real server on a thread of the test process, and the official clients for it."""

import asyncio
import secrets
import time
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import anthropic
import openai
import requests
from google import genai
from prometheus_client.parser import text_string_to_metric_families

from reprefix.engine.options import EngineOptions
from reprefix.server.launch import ServerOptions, launch
from reprefix.web.running import listen, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = "You are the assistant of a small library. Loans last three weeks, and may be renewed twice. " * 2
QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


class Clock:
    def __init__(self):
        self.ahead_s = 0.0

    def __call__(self):
        return time.time() + self.ahead_s


@dataclass
class Server:
    url: str
    model: str
    clock: Clock
    log: Path | None

    def openai(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def gemini(self, key):
        return genai.Client(api_key=key, vertexai=False, http_options={"base_url": self.url})

    def post(self, path, body=None, key=None, **options):
        headers = options.pop("headers", {}) | ({"x-api-key": key} if key else {})
        return requests.post(self.url + path, json=body, headers=headers, timeout=120, **options)

    def reused(self, prompt, key=None, **fields):
        """The tokens that a chat request with this system prompt takes from the cache."""
        response = self.post("/v1/chat/completions", chat(prompt, **{"model": self.model} | fields), key)
        assert response.ok, response.text
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=10).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )


def chat(system=RULES, question=QUESTION, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": MODEL, "messages": messages, "max_tokens": 1, "temperature": 0} | fields


def new_key():
    return f"sk-{secrets.token_hex(12)}"


def eventually(condition):
    while not condition():  # pytest-timeout bounds this
        time.sleep(0.02)


@contextmanager
def running(model=MODEL, *, keys=(), warm=None, log=None, cache_memory=96 * 2**20, **engine):
    engine = EngineOptions(str(model), cache_memory=cache_memory, **engine)
    clock, started, stopping = Clock(), Future(), Future()

    async def serve(app):
        try:
            async with serving(app, listen("127.0.0.1", 0)) as url:
                started.set_result(url)
                await asyncio.wrap_future(stopping)
        except Exception as error:
            started.set_exception(error)

    with launch(ServerOptions(engine, keys=keys, warm=warm, log=log), print, clock) as app:
        thread = Thread(target=asyncio.run, args=(serve(app),))
        thread.start()
        try:
            yield Server(started.result(), engine.model, clock, log)
        finally:
            stopping.set_result(None)
            thread.join()
