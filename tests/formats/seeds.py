"""Requests and replies that use most fields, for the fuzzer to mutate."""

from tests.formats.bodies import SCHEMA, URLS, body, text, user

_MARKER = {"type": "ephemeral"}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_DATA_URL = "data:image/png;base64,AAAA"
_OWN_SCHEMA = {
    "type": "OBJECT",
    "properties": {"a": {"anyOf": [{"ref": "#/defs/b"}], "nullable": True}},
    "defs": {"b": {"type": "ARRAY", "items": {"enum": ["x"], "format": "enum"}, "minItems": "1"}},
    "propertyOrdering": ["a"],
}

REQUESTS = [
    *map(body, URLS),
    body(
        "anthropic",
        system=[text("x-anthropic-billing-header: 1", "1h"), text("a", "1h")],
        messages=[
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "t", "signature": "s"}]},
            *user(
                {"type": "tool_result", "tool_use_id": "c", "content": [text("b", "5m"), _IMAGE]},
                {
                    "type": "document",
                    "source": {"type": "text", "data": "d"},
                    "citations": {"enabled": False},
                },
            ),
        ],
        cache_control=_MARKER,
        thinking={"type": "enabled", "budget_tokens": 9},
        tool_choice={"type": "tool", "name": "weather"},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        context_management={"edits": [{"type": "clear_thinking", "keep": "all"}]},
        stop_sequences=["x"],
        stream=True,
    ),
    body(
        "chat",
        messages=[
            {"role": "assistant", "content": "a", "reasoning_content": "r", "cache_control": _MARKER},
            *user(text("a", **_BREAKPOINT), {"type": "image_url", "image_url": {"url": _DATA_URL}}),
        ],
        response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        prompt_cache_options={"mode": "explicit", "ttl": "30m"},
        logit_bias={"1": 2},
        logprobs=True,
        top_logprobs=2,
        temperature=0.5,
        seed=1,
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    ),
    body(
        "responses",
        instructions="i",
        input=[
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "s"}]},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [{"type": "input_text", "text": "o", **_BREAKPOINT}],
            },
            *user({"type": "input_image", "image_url": _DATA_URL}),
        ],
        tool_choice={
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "weather"}],
        },
        prompt_cache_options={"prewarm": True},
        prompt_cache_retention="24h",
        reasoning={"effort": "low"},
        include=["message.output_text.logprobs"],
        stream=True,
    ),
    body("completions", prompt=[[1, 2], [3]], logprobs=1, best_of=1),
    body("completions", prompt=["a", "b"], echo=True, stream=True),
    body(
        "gemini",
        generationConfig={
            "responseMimeType": "application/json",
            "responseSchema": _OWN_SCHEMA,
            "thinkingConfig": {"thinkingBudget": 5, "includeThoughts": True},
            "topK": 4.0,
        },
        toolConfig={"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["weather"]}},
        safetySettings=[{"threshold": "OFF"}],
    ),
    {
        "model": "models/m",
        "contents": {"parts": [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]},
        "ttl": "9s",
    },
    {"expireTime": "2030-01-01T00:00:00Z"},
    body("converse", system=[{"text": "s"}, {"cachePoint": {"type": "default", "ttl": "1h"}}]),
]

_ANTHROPIC_USAGE = {
    "input_tokens": 5,
    "cache_read_input_tokens": 9,
    "cache_creation_input_tokens": 3,
    "cache_creation": {"ephemeral_1h_input_tokens": 2},
    "iterations": [{"type": "compaction", "input_tokens": 4}],
}
REPLIES = [
    {"type": "message_start", "message": {"id": "a", "model": "m", "usage": _ANTHROPIC_USAGE}},
    {"usage": _ANTHROPIC_USAGE, "diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}},
    {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}, "timings": {"cache_n": 1}},
    {
        "response": {
            "usage": {
                "input_tokens": 9,
                "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 4},
            },
            "prompt_cache_diagnostics": {"reason": "input_changed", "cache_missed_tokens": 3},
        }
    },
    {"usageMetadata": {"promptTokenCount": 9, "totalTokenCount": 9}, "expireTime": "2030-01-01T00:00:00Z"},
    {"metadata": {"usage": {"inputTokens": 9, "cacheDetails": [{"ttl": "1h", "inputTokens": 2}]}}},
    {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}},
]
