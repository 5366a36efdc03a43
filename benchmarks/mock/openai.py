"""OpenAI's Chat and Responses APIs: breakpoints from GPT-5.6 on, and automatic caching before it."""

import json

from benchmarks.mock.ledger import MINIMUM_TOKENS, SECONDS, Bill, Entry, Prompt, RefusedError, live, without

MARKER = "prompt_cache_breakpoint"
MARKABLE = {"text", "image_url", "input_audio", "file", "input_text", "input_image", "input_file"}


def _has_breakpoints(body):
    return body["model"].removeprefix("openai/").startswith(("gpt-5.6", "gpt-6"))


def _items(body):
    items = body.get("messages") or body.get("input") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def _role(item):
    role = "tool" if str(item.get("type")).endswith("_output") else item.get("role", "assistant")
    return "developer" if role == "system" else role


def _ttl(body, holder, allowed=True):
    if (marker := holder.get(MARKER)) is None:
        return None
    if not _has_breakpoints(body):
        raise RefusedError("prompt_cache_breakpoint is not supported on this model")
    if not allowed or marker.get("mode") != "explicit" or ("ttl" in marker and "messages" in body):
        raise RefusedError("Unknown or invalid parameter: prompt_cache_breakpoint")
    return marker.get("ttl", _default_ttl(body))


def _default_ttl(body):
    ttl = (body.get("prompt_cache_options") or {}).get("ttl", "30m")
    if ttl not in (("30m",) if "messages" in body else ("30m", "12h")):
        raise RefusedError("Invalid value: prompt_cache_options.ttl")
    return ttl


def read(body, key):
    """The prompt, and the message ends at which the implicit breakpoint may stand."""
    if "prompt_cache_options" in body and not _has_breakpoints(body):
        raise RefusedError("prompt_cache_options is not supported on this model")
    settings = ("prompt_cache_key", "parallel_tool_calls", "text", "reasoning", "response_format")
    prompt, ends, items = Prompt(key, body["model"], *map(body.get, settings)), [], _items(body)
    for tool in body.get("tools") or []:
        prompt.add("tools", tool, _ttl(body, tool, allowed=False))
    if body.get("instructions"):
        prompt.add("developer", {"text": body["instructions"]})
    for item, following in zip(items, [*map(_role, items[1:]), None], strict=False):
        role, content = _role(item), item.get("content", item.get("output"))
        _ttl(body, item, allowed=False)
        for part in [{"text": content}] if isinstance(content, str) else content or []:
            markable = part.get("type") in MARKABLE and (role != "assistant" or "messages" in body)
            prompt.add(role, without(part, MARKER), _ttl(body, part, markable))
        if item.get("tool_calls") or content is None:
            prompt.add(role, without(item, "content"))
        if role == "user" or (role != following and (role == "tool" or (role == "developer" and not ends))):
            ends += prompt[-1:]
    return prompt, ends


def bill(body, key, entries, now):
    prompt, ends = read(body, key)
    if not _has_breakpoints(body):
        read_tokens = max((prefix.tokens for prefix in prompt if live(entries, prefix, now)), default=0)
        kept = {prefix.name: Entry("5m", now + 300) for prefix in prompt if prefix.tokens >= MINIMUM_TOKENS}
        return Bill(prompt.tokens, read_tokens // 128 * 128, entries=kept)
    explicit = [prefix for prefix in prompt if prefix.ttl]
    looked_up, marked = explicit[:2] + explicit[-50:], explicit[-4:]
    if (body.get("prompt_cache_options") or {}).get("mode") != "explicit" and ends:
        ends[-1].ttl = ends[-1].ttl or _default_ttl(body)
        looked_up, marked = looked_up + ends[:1] + ends[-21:], explicit[-3:] + ends[-1:]
    marked = [prefix for prefix in marked if prefix.tokens >= MINIMUM_TOKENS]
    hits = sorted((prefix for prefix in looked_up if live(entries, prefix, now)), key=lambda hit: hit.tokens)
    held = max((hit.tokens for hit in hits), default=0)
    held_long = max((hit.tokens for hit in hits if entries[hit.name].ttl == "12h"), default=0)
    long = max([held_long, *(prefix.tokens for prefix in marked if prefix.ttl == "12h")])
    short = max([long, held, *(prefix.tokens for prefix in marked)])
    # A 12h write bills again the tokens that were held for only 30m.
    written = {"12h": long - held_long, "30m": short - max(long, held)}
    result = Bill(prompt.tokens, short - sum(written.values()), written)
    for prefix in hits[-1:] + marked:
        entry, ttl = live(entries, prefix, now), prefix.ttl or "30m"
        longer = entry and entry.expires > now + SECONDS[ttl]
        result.entries[prefix.name] = entry if longer else Entry(ttl, now + SECONDS[ttl])
    return result


def error(message):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


def reply(body, result):
    """The reply as a document and as stream events."""
    details = {"cached_tokens": result.read}
    if _has_breakpoints(body):
        details["cache_write_tokens"] = sum(result.written.values())
    return (_chat if "messages" in body else _response)(body, result, details)


def _chat(body, result, details):
    head = {"id": "chatcmpl-mock", "created": 0, "model": body["model"]}
    usage = {
        "prompt_tokens": result.tokens,
        "completion_tokens": 1,
        "total_tokens": result.tokens + 1,
        "prompt_tokens_details": details,
    }
    message, choice = {"role": "assistant", "content": "ok"}, {"index": 0, "finish_reason": "stop"}
    chunks = [{"choices": [choice | {"delta": message}]}]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    document = head | {
        "object": "chat.completion",
        "choices": [choice | {"message": message}],
        "usage": usage,
    }
    return document, [f"data: {event}\n\n" for event in [*events, "[DONE]"]]


def _response(body, result, details):
    if result.written:
        details["cache_write_tokens_details"] = {f"ttl_{ttl}_tokens": n for ttl, n in result.written.items()}
    silent = (body.get("prompt_cache_options") or {}).get("prewarm")
    text = {"type": "output_text", "text": "ok", "annotations": []}
    message = {
        "id": "msg_mock",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [text],
    }
    document = {
        "id": "resp_mock",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
        "status": "completed",
        "output": [] if silent else [message],
        "usage": {
            "input_tokens": result.tokens,
            "input_tokens_details": details,
            "output_tokens": 0 if silent else 1,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": result.tokens + (0 if silent else 1),
        },
    }
    events = [
        {"type": "response.created", "response": document | {"output": [], "usage": None}},
        {"type": "response.completed", "response": document},
    ]
    return document, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
