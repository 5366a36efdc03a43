"""One conversation in each format: a tool, a system prompt, a question, a call and its result."""

import copy

from reprefix.formats import FORMATS

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks up the weather.", "parameters": SCHEMA}
SYSTEM, QUESTION, ARGUMENTS = "You are a travel agent.", "Weather in Oslo?", '{"city":"Oslo"}'

URLS = {
    "anthropic": "/v1/messages",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "completions": "/v1/completions",
    "gemini": "/v1beta/models/m:generateContent",
    "converse": "/model/m/converse",
}

_BODIES = {
    "anthropic": {
        "model": "m",
        "max_tokens": 50,
        "tools": [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        "system": SYSTEM,
        "messages": [
            {"role": "user", "content": QUESTION},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "{}"}]},
        ],
    },
    "chat": {
        "model": "m",
        "max_tokens": 50,
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": QUESTION},
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "{}"},
        ],
    },
    "responses": {
        "model": "m",
        "max_output_tokens": 50,
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            {"role": "developer", "content": SYSTEM},
            {"role": "user", "content": QUESTION},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "{}"},
        ],
    },
    "completions": {"model": "m", "max_tokens": 50, "prompt": QUESTION},
    "gemini": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [{"functionCall": {"id": "c1", "name": "weather", "args": {"city": "Oslo"}}}],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"id": "c1", "name": "weather", "response": {}}}],
            },
        ],
        "generationConfig": {"maxOutputTokens": 50},
    },
    "converse": {
        "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
        "system": [{"text": SYSTEM}],
        "messages": [
            {"role": "user", "content": [{"text": QUESTION}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": {}}}],
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "{}"}]}}]},
        ],
    },
}


def body(name, **fields):
    return copy.deepcopy(_BODIES[name]) | fields


def parse(name, document=None, **fields):
    return FORMATS[name].parse(document or body(name, **fields), URLS[name])


def identities(request):
    return [segment.identity for segment in request.segments]


def text(words, ttl=None, **fields):
    """An Anthropic text block, marked if it has a lifetime."""
    marker = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {}
    return {"type": "text", "text": words, **marker, **fields}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]
