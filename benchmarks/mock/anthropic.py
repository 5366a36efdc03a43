"""Anthropic's Messages API. Where its docs are silent, this takes the dearer reading."""

import json

from benchmarks.mock.ledger import MINIMUM_TOKENS, SECONDS, Bill, Entry, Prompt, RefusedError, live, without

LOOKBACK = 20


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _ttl(marker):
    if marker is None:
        return None
    if marker.get("type") != "ephemeral" or marker.get("ttl", "5m") not in ("5m", "1h"):
        raise RefusedError(f"cache_control: invalid value {marker}")
    return marker.get("ttl", "5m")


def _markable(block):
    kind = block.get("type")
    return kind not in ("thinking", "redacted_thinking") and not (kind == "text" and not block.get("text"))


def _walk(body):
    yield from (("tool", tool) for tool in body.get("tools") or [])
    yield from (("system", block) for block in _blocks(body.get("system")))
    for message in body["messages"]:
        yield from ((message["role"], block) for block in _blocks(message.get("content")))


def read(body, key):
    prompt = Prompt(key, body["model"])
    ttls, last_markable, previous, in_messages = [], None, None, False
    for role, block in _walk(body):
        ttl = _ttl(block.get("cache_control"))
        if ttl and block.get("defer_loading"):
            raise RefusedError(
                f"Tool '{block['name']}' cannot have both defer_loading=true and cache_control set."
            )
        if ttl and not _markable(block):
            raise RefusedError("cache_control cannot be set for thinking or empty text blocks")
        inner = block.get("content") if isinstance(block.get("content"), list) else []
        marked = [found for found in (*(_ttl(part.get("cache_control")) for part in inner), ttl) if found]
        ttls += marked
        if block.get("defer_loading") or str(block.get("text")).startswith("x-anthropic-billing-header:"):
            continue
        if role in ("user", "assistant") and not in_messages:
            in_messages = True
            prompt.mix(body.get("tool_choice"), body.get("thinking"), body.get("output_config"))
        kind = block.get("type")
        in_run = kind == previous and kind in ("tool_use", "tool_result")
        prompt.add(role, without(block, "cache_control"), marked[-1] if marked else None, in_run)
        previous, last_markable = kind, prompt[-1] if _markable(block) else last_markable
    if (ttl := _ttl(body.get("cache_control"))) and last_markable:
        if last_markable.ttl not in (None, ttl):
            raise RefusedError("cache_control: the top-level ttl differs from that of the last block")
        last_markable.ttl = ttl
        ttls.append(ttl)
    _check(body, ttls)
    return prompt


def _check(body, ttls):
    if len(ttls) > 4:
        raise RefusedError(f"A maximum of 4 blocks with cache_control may be provided. Found {len(ttls)}.")
    if ttls != sorted(ttls):
        raise RefusedError(
            "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block."
        )
    if body.get("max_tokens") == 0 and (
        body.get("stream")
        or (body.get("thinking") or {}).get("type") == "enabled"
        or (body.get("output_config") or {}).get("format")
        or (body.get("tool_choice") or {}).get("type") in ("any", "tool")
    ):
        raise RefusedError("max_tokens: 0 cannot be combined with these settings")


def bill(body, key, entries, now):
    prompt = read(body, key)
    marked = [prefix for prefix in prompt if prefix.ttl and prefix.tokens >= MINIMUM_TOKENS]
    hits = [
        prefix
        for prefix in prompt
        if prefix.name in entries
        and live(entries, prefix, now)
        and any(
            prefix.tokens <= mark.tokens and mark.position - prefix.position < LOOKBACK for mark in marked
        )
    ]
    result = Bill(prompt.tokens, read=hits[-1].tokens if hits else 0)
    # Only the longest hit and the marked prefixes are renewed, for the lifetime that was paid for.
    for prefix in hits[-1:] + marked:
        if prefix.tokens > result.read:
            ttl = prefix.ttl
        else:
            ttl = entry.ttl if (entry := live(entries, prefix, now)) else "5m"
        result.entries[prefix.name] = Entry(ttl, now + SECONDS[ttl])
    long = max([result.read, *(prefix.tokens for prefix in marked if prefix.ttl == "1h")])
    short = max([long, *(prefix.tokens for prefix in marked)])
    result.written = {"1h": long - result.read, "5m": short - long}
    return result


def error(message):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def reply(body, result):
    """The reply as a document and as stream events."""
    silent = body.get("max_tokens") == 0
    usage = {
        "input_tokens": result.fresh,
        "cache_read_input_tokens": result.read,
        "cache_creation_input_tokens": sum(result.written.values()),
        "cache_creation": {f"ephemeral_{ttl}_input_tokens": count for ttl, count in result.written.items()},
        "output_tokens": 0 if silent else 1,
    }
    message = {
        "id": "msg_mock",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [] if silent else [{"type": "text", "text": "ok"}],
        "stop_reason": "max_tokens" if silent else "end_turn",
        "stop_sequence": None,
        "usage": usage,
    }
    events = [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ok"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
    return message, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
