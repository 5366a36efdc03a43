"""Adds cache markers to a request, and refuses those that the provider would refuse."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from reprefix.chat.request import Document, Location, Marker, MarkerStyle, Request, Segment
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import dig, get, put
from reprefix.formats.registry import FORMATS
from reprefix.formats.segments import TTLS

MAX_MARKERS = 4
"""Anthropic's and Bedrock's limit. OpenAI takes any number, and writes at the latest four."""

_TYPES: Mapping[MarkerStyle, tuple[str, str]] = {
    "cache_control": ("type", "ephemeral"),
    "cachePoint": ("type", "default"),
    "prompt_cache_breakpoint": ("mode", "explicit"),
}


def mark(request: Request, ttls_s: Mapping[int, int], style: MarkerStyle | None = None) -> Document:
    """A copy of the request's body, with a marker of the given lifetime on each segment, by index."""
    body = request.body
    style = style or FORMATS[request.format].marker_style
    # From the end, because Converse's markers are elements, which move what follows them.
    for index in sorted(ttls_s, reverse=True):
        segment = request.segments[index]
        if style is None or not segment.markable:
            raise InvalidInputError(f"{segment.path} takes no cache marker", segment.path)
        body = _mark(request, body, segment, style, _spell(request, style, ttls_s[index]))
    return body


def _spell(request: Request, style: MarkerStyle, ttl_s: int) -> Document:
    names = {seconds: name for name, seconds in TTLS[style].items()}
    if ttl_s not in names:
        raise InvalidInputError(f"{style} takes a lifetime of {' or '.join(TTLS[style])}, not {ttl_s} s")
    default = names[min(names)]
    if style == "prompt_cache_breakpoint":
        default = dig(request.body, "prompt_cache_options", "ttl") or default
    field, value = _TYPES[style]
    return {field: value} if names[ttl_s] == default else {field: value, "ttl": names[ttl_s]}


def _mark(request: Request, body: Document, segment: Segment, style: MarkerStyle, marker: Document) -> Any:
    at = segment.location
    if style == "cachePoint":
        blocks, after = get(body, at[:-1]), int(at[-1]) + 1
        return put(body, at[:-1], [*blocks[:after], {style: marker}, *blocks[after:]])
    if request.format == "responses" and segment.kind == "tool_result" and "content" not in at:
        output = segment.value["output"]
        at = (*at, "output", len(output) - 1) if isinstance(output, list) else (*at, "output")
    target = get(body, at)
    if isinstance(target, dict):
        return put(body, at, {**target, style: marker})
    parts = [
        {"type": "input_text" if request.format == "responses" else "text", "text": target, style: marker}
    ]
    return put(body, at, [{"role": "user", "content": parts}] if at == ("input",) else parts)


def check_markers(request: Request) -> None:
    """Raise the error that the provider answers to this request's markers, if it answers one."""
    for marker in request.markers:
        _check_spelling(request, marker)
    limited = [marker for marker in request.markers if marker.style != "prompt_cache_breakpoint"]
    if len(limited) > MAX_MARKERS:
        raise InvalidInputError(
            f"A maximum of {MAX_MARKERS} blocks with cache_control may be provided. Found {len(limited)}."
        )
    for earlier, later in pairwise(limited):
        if later.automatic and later.segment == earlier.segment and later.ttl_s != earlier.ttl_s:
            raise _refusal(("cache_control", "ttl"), "must equal the ttl of the last block's cache_control.")
        if later.ttl_s > earlier.ttl_s:
            problem = "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block."
            raise _refusal((*later.location, "ttl"), problem)
    tools = request.body.get("tools") or [] if request.format == "anthropic" else []
    for tool in tools:
        if tool.get("defer_loading") and tool.get("cache_control"):
            raise InvalidInputError(
                f"Tool '{tool.get('name')}' cannot have both defer_loading=true and cache_control set.",
                "tools",
            )


def _check_spelling(request: Request, marker: Marker) -> None:
    written, at = get(request.body, marker.location), marker.location
    field, value = _TYPES[marker.style]
    if written.get(field) != value:
        raise _refusal((*at, field), f"Input should be '{value}'")
    if written.get("ttl") not in (None, *TTLS[marker.style]):
        raise _refusal((*at, "ttl"), "Input should be " + " or ".join(map(repr, TTLS[marker.style])))
    if request.format == "chat" and marker.ttl_s == TTLS["prompt_cache_breakpoint"]["12h"]:
        raise _refusal((*at, "ttl"), "'12h' is supported only by the Responses API.")
    segment = request.segments[marker.segment]
    if marker.style == "prompt_cache_breakpoint" and segment.kind == "tool":
        raise _refusal(at, "a tool takes no breakpoint.")
    if marker.style == "cache_control" and segment.kind == "thinking":
        raise _refusal(at, "Extra inputs are not permitted")
    if marker.style == "cache_control" and segment.kind == "text" and segment.text == "":
        raise _refusal(at[:-1], "cache_control cannot be set for empty text blocks")


def _refusal(at: Location, problem: str) -> InvalidInputError:
    path = ".".join(map(str, at))  # as Anthropic spells paths
    return InvalidInputError(f"{path}: {problem}", path)
