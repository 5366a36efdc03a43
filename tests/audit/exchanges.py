"""Writes synthetic logs."""

import json
from datetime import UTC, datetime

from reprefix.providers import Cache, Chain, Rulebook
from tests.diagnosis.prompts import request, wire

START = 1_796_115_600  # 2026-12-01 09:00 UTC
BOOK = Rulebook()


def usage_object(api, prompt, read, written=0, output=10):
    if api == "anthropic":
        cached = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return {"usage": {"input_tokens": prompt - read - written, "output_tokens": output, **cached}}
    if api == "bedrock":
        cached = {"cacheReadInputTokens": read, "cacheWriteInputTokens": written}
        return {"usage": {"inputTokens": prompt - read - written, "outputTokens": output, **cached}}
    if api == "gemini":
        return {"usageMetadata": {"promptTokenCount": prompt, "cachedContentTokenCount": read}}
    details = (
        {}
        if read is None
        else {"prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written}}
    )
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": output, **details}}


def exchange(api, prompt, at, counts=None, **fields):
    """`counts` are the prompt's tokens, those read and those written."""
    url, body = wire(api, prompt)
    time = None if at is None else datetime.fromtimestamp(START + at, UTC).isoformat()
    response = counts and usage_object(api, *counts)
    return {
        "time": time,
        "url": url,
        "request": body,
        "status": 200,
        "response": response,
        "sse": None,
    } | fields


class Traffic:
    """Exchanges with the usage that the rules give."""

    def __init__(self):
        self.records, self._cache = [], Cache()

    def forget(self):
        self._cache = Cache()

    def send(self, prompt, at, api="anthropic", **fields):
        parsed = request(api, prompt)
        usage = self._cache.send(
            Chain.of(parsed, BOOK.find(parsed.model) or BOOK.named("self-hosted")), at
        ).usage
        ttft_s = round(0.3 + (usage.prompt - usage.read) / 4000, 3)
        counts = (usage.prompt, usage.read, usage.all_written, 150)
        self.records.append(exchange(api, prompt, at, counts, **{"ttft_s": ttft_s} | fields))
        return self


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path
