"""Records as each producer writes them.

The files in `samples/` were written by the producers' own packages around a loopback mock: LiteLLM 1.108
(null fields and prices dropped), OpenLLMetry 0.62, OpenInference 0.1.81 and Langfuse 5.4.
"""

import json
from pathlib import Path

from reprefix.logs.reading import Logs, reread
from tests.formats.bodies import body

SAMPLES = Path(__file__).parent / "samples"
TIME, START = "2026-12-01T09:00:00Z", 1_796_115_600
USAGE = {
    "input_tokens": 5,
    "cache_read_input_tokens": 128_955,
    "cache_creation_input_tokens": 1253,
    "output_tokens": 7,
}
REPLY = {"id": "msg_1", "type": "message", "model": "claude-sonnet-4-5", "usage": USAGE}
URL = "https://api.anthropic.com/v1/messages"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, *records):
    path.write_text(lines(*records))
    return path


def read(*paths):
    """The entries and the tally, once every record is accounted for and every request can be read again."""
    with Logs(paths) as logs:
        entries = logs.collect(lambda entry: entry)
        assert all(reread(entry.origin) == entry.request for entry in entries if entry.request)
    tally = logs.tally
    assert tally.records == len(entries) + tally.merged + tally.bad + tally.skipped.total()
    return entries, tally


def exchange(**fields):
    return {"time": TIME, "url": URL, "request": body("anthropic"), "status": 200, "response": REPLY} | fields


def har_entry(url=URL, method="POST", **content):
    return {
        "startedDateTime": TIME,
        "timings": {"wait": 250},
        "request": {
            "method": method,
            "url": f"{url}?key=SECRET",
            "headers": [{"name": "x-api-key", "value": "SECRET"}],
            "postData": {"text": json.dumps(body("anthropic", stream=True))},
        },
        "response": {
            "status": 200,
            "content": content or {"text": f"data: {json.dumps({'message': REPLY})}\n\n"},
        },
    }


def bedrock(**fields):
    counts = {"inputTokenCount": 5, "cacheReadInputTokenCount": 128_955, "cacheWriteInputTokenCount": 1253}
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": TIME,
        "accountId": "1",
        "region": "us-east-1",
        "operation": "Converse",
        "modelId": "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-5",
        "input": {"inputBodyJson": body("converse"), **counts},
        "output": {"outputTokenCount": 7},
    } | fields


def observation(usage, **fields):
    return {
        "id": "o1",
        "type": "GENERATION",
        "start_time": "2026-12-01 09:00:00.000000",
        "completion_start_time": "2026-12-01 09:00:00.250000",
        "provided_model_name": "claude-sonnet-4-5",
        "input": json.dumps(body("chat")["messages"]),
        "model_parameters": "{}",
        "usage_details": usage,
        "prompt_name": "agent",
        "prompt_version": 3,
    } | fields


def span(**attributes):
    given = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 9} | attributes
    return {"context": {}, "start_time": TIME, "attributes": given}


def claude(kind, second, output=7, message=None, **fields):
    reply = REPLY | {"usage": USAGE | {"output_tokens": output}} | (message or {})
    line = {"type": kind, "sessionId": "s", "timestamp": f"2026-12-01T09:00:{second:02}Z"}
    return line | ({"message": reply} if kind == "assistant" else {}) | fields


def codex(kind, second, **payload):
    return {"timestamp": f"2026-12-01T09:00:{second:02}Z", "type": kind, "payload": payload}


def codex_count(second, last, total):
    usages = {"last_token_usage": last, "total_token_usage": total}
    info = {
        name: {"input_tokens": n, "cached_input_tokens": 10, "output_tokens": 1} for name, n in usages.items()
    }
    return codex("event_msg", second, type="token_count", info=info)


PI = {
    "type": "message",
    "timestamp": TIME,
    "message": {
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "timestamp": START * 1000,
        "usage": {"input": 5, "cacheRead": 128_955, "cacheWrite": 1253, "output": 7},
    },
}
NAMED_CACHE = exchange(
    url="https://host/v1beta/cachedContents",
    request={"model": "models/gemini-3", "contents": [{"parts": [{"text": "a"}]}]},
    response={
        "name": "cachedContents/1",
        "updateTime": TIME,
        "expireTime": "2026-12-01T10:00:00Z",
        "usageMetadata": {"totalTokenCount": 5000},
    },
)
PROXIED = exchange(reprefix=1, ttft_s=1.5, proxy={"markers": {"system": "1h"}, "held_s": 1.0})

EVERY_RECORD = [
    *(json.loads(file.read_text().splitlines()[0]) for file in sorted(SAMPLES.glob("*.jsonl"))),
    *(exchange(), NAMED_CACHE, PROXIED, body("chat"), USAGE, REPLY, PI, bedrock(), span()),
    {"log": {"entries": [har_entry(), har_entry(text="e30=", encoding="base64")]}},
    {"events": [{"message": json.dumps(bedrock())}]},
    {"custom_id": "1", "params": body("anthropic")},
    observation({"input": 5, "input_cache_read": 9, "input_cache_creation_1h": 2, "output": 1, "total": 17}),
    *(claude("user", 0), claude("assistant", 1, isSidechain=True, agentId="a")),
    *(codex("session_meta", 0, id="b", forked_from_id="a"), codex_count(1, 100, 100)),
]
