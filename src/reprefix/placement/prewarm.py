"""Requests that write or renew an entry and generate next to nothing."""

from collections.abc import Mapping
from typing import Any

from reprefix import formats
from reprefix.chat.request import Document, Request
from reprefix.errors import UnsupportedError
from reprefix.formats.documents import dig, without
from reprefix.providers import Rules

MAX_OUTPUT_TOKENS = 16  # the least that the Responses API takes


def is_prewarm(request: Request) -> bool:
    return request.body.get("max_tokens") == 0 or dig(request.body, "prompt_cache_options", "prewarm") is True


def silenced(request: Request, rules: Rules | None) -> Document:
    """The same prefix and settings, asking for the shortest reply that the API allows."""
    body = without(request.body, "stream", "stream_options", "n", "background", "diagnostics")
    match request.format:
        case "anthropic":
            if dig(body, "thinking", "type") == "enabled":
                raise UnsupportedError(
                    "a request with a thinking budget cannot be warmed without paying for it"
                )
            forced = dig(body, "tool_choice", "type") in ("any", "tool") or dig(
                body, "output_config", "format"
            )
            return body | {"max_tokens": 1 if forced else 0}
        case "responses" if rules and "responses" in rules.marker_formats:
            options = (body.get("prompt_cache_options") or {}) | {"prewarm": True}
            return body | {"prompt_cache_options": options, "store": False}
        case "responses":
            return body | {"max_output_tokens": MAX_OUTPUT_TOKENS, "store": False}
        case "chat" if "max_tokens" not in body:
            return body | {"max_completion_tokens": MAX_OUTPUT_TOKENS if rules else 1}
        case "chat" | "completions":
            return without(body, "max_completion_tokens") | {"max_tokens": 1}
        case "gemini":
            name = "generation_config" if "generation_config" in body else "generationConfig"
            config = without(body.get(name) or {}, "max_output_tokens")
            return body | {name: config | {"maxOutputTokens": 1}}
    return body | {"inferenceConfig": (body.get("inferenceConfig") or {}) | {"maxTokens": 1}}


def cut_after(request: Request, position: int) -> Document:
    """The request without the content past a segment, as far as it stays valid without it."""
    body, segments = request.body, request.segments
    field = "input" if request.format == "responses" else "messages"
    if request.format == "converse" or isinstance(body.get(field), str):
        return body
    if segments[position].section != "messages":
        opening = [s.message for s in segments if s.section == "system" and s.message is not None]
        return body | {
            field: [*body[field][: max(opening, default=-1) + 1], {"role": "user", "content": "."}]
        }
    # A reply needs the turn after it, and a tool's call needs every result.
    while position + 1 < len(segments) and (
        segments[position].role == "assistant" or segments[position + 1].kind == "tool_result"
    ):
        position += 1
    _, message, *inner = segments[position].location
    body = body | {field: body[field][: int(message) + 1]}
    if len(inner) == 2:
        blocks = (field, message, inner[0])
        body = formats.put(body, blocks, formats.get(body, blocks)[: int(inner[1]) + 1])
    return body


def with_markers(request: Request, ttls_s: Mapping[int, int]) -> Document:
    """The request with these markers and no others, so that it writes nowhere else."""
    body: Any = request.body
    for marker in reversed(request.markers):
        *holder, name = marker.location
        body = formats.put(body, tuple(holder), without(formats.get(body, tuple(holder)), str(name)))
    body = formats.mark(formats.FORMATS[request.format].parse(body), ttls_s)
    if request.format in ("chat", "responses"):
        body = body | {
            "prompt_cache_options": (body.get("prompt_cache_options") or {}) | {"mode": "explicit"}
        }
    return dict(body)
