"""A request without its text: all that a provider's cache can tell about it.

Ids are Python's keyed hashes, which are fast and mean nothing to another process. Ids that must leave this
one come from `portable_id`.
"""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import repeat
from typing import Any

import msgspec

from reprefix.chat.request import Request, Segment
from reprefix.providers.rules import Rules

UNSEEN = 0  # the id of a segment that the provider leaves out of the prefix
SECTIONS = ("tools", "system", "messages")

_BLOCK_BYTES = 512  # about 128 tokens
_IMAGE_BYTES = 4000  # a provider counts an image by its pixels; this is a common size
_RUNS = {"tool_call": 1, "tool_result": 2}
_KEY_SETTINGS = ("prompt_cache_key", "cache_salt")
_STORED_STATE = ("cachedContent", "previous_response_id", "conversation")


Identify = Callable[[bytes], int]


class Links(msgspec.Struct, frozen=True, gc=False):
    """Consecutive parts of a prompt."""

    ids: "array[int]"
    sizes: "array[int]"  # in bytes of text, or in any unit proportional to tokens
    starts: tuple[int, ...] = (0, 0, 0)  # of each section


class Outline(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    segments: Links  # one for each of the request's segments
    blocks: Links | None  # finer parts, for a cache that can match inside a segment
    markable: bytes  # a flag for each segment
    replies: bytes  # a flag for each segment that the assistant wrote
    runs: bytes  # 1 for a tool call and 2 for a result, where a run of either is one position of the lookback
    markers: tuple[tuple[int, float], ...]  # the client's, as (segment, seconds)
    message_ends: tuple[
        int, ...
    ]  # where a provider that marks by itself looks, and at the last of which it writes
    ttl_s: float  # of what the provider stores unasked
    settings: tuple[
        tuple[str, int], ...
    ]  # those that are part of the prefix and not at their default, hashed
    key: int  # the cache key or salt, hashed, or 0
    stored_state: bool  # the prompt continues something that only the provider holds
    tokens: int | None = None  # the exact count, where `blocks` come from the real tokenizer


def portable_id(data: bytes) -> int:
    return int.from_bytes(sha256(data).digest()[:8], signed=True)


def outline(request: Request, rules: Rules, identify: Identify = hash) -> Outline:
    segments, settings = request.segments, request.settings
    kinds, identities = [each.kind for each in segments], [each.identity for each in segments]
    ids, sizes = array("q", map(identify, identities)), array("I", map(len, identities))
    starts = _shared(_starts(segments))
    for index, size in _media_sizes(segments, kinds):
        sizes[index] = size
        identities[index] = str(ids[index]).encode().ljust(size)
    if "thinking" in kinds and not _keeps_thinking(request, rules):
        for index in _past_thinking(segments):
            ids[index], sizes[index] = UNSEEN, 0
    if "web_tools" in rules.settings:
        implied = _implied_settings(segments, kinds, starts[1])
        for index in implied.pop("web_tool_indexes", ()):
            ids[index] = UNSEEN
        settings = {**settings, **implied} if implied else settings
    links = Links(ids, sizes, starts)
    explicit = _lookup(settings, "prompt_cache_options.mode") == "explicit"
    return Outline(
        segments=links,
        blocks=_blocks(identities, links, identify) if rules.matching == "prefix" else None,
        markable=_shared(bytes([each.markable for each in segments])),
        replies=_shared(bytes([each.role == "assistant" for each in segments])),
        runs=_shared(bytes(len(kinds) if request.format == "converse" else map(_RUNS.get, kinds, repeat(0)))),
        markers=_shared(_markers(request, rules)),
        message_ends=_message_ends(segments, starts[2])
        if rules.matching == "message-ends" and not explicit
        else (),
        ttl_s=_unasked_ttl_s(settings, rules),
        settings=_prefix_settings(settings, rules, identify),
        key=_key(settings, identify) if rules.key != "ignored" else 0,
        stored_state=any(map(settings.get, _STORED_STATE)),
    )


def setting(request: Request, name: str) -> Any:
    """The value of a setting that the rules name, or None."""
    segments = request.segments
    implied = _implied_settings(segments, [each.kind for each in segments], _starts(segments)[1])
    return _lookup({**request.settings, **implied}, name)


@lru_cache(maxsize=1024)
def _shared(value: Hashable) -> Any:
    """One copy of a value that many outlines have, since an audit keeps an outline for every request."""
    return value


def _starts(segments: Sequence[Segment]) -> tuple[int, ...]:
    tools = head = 0
    for segment in segments:
        if segment.section == "messages":
            break
        head += 1
        tools += segment.section == "tools"
    return 0, tools, head


def _blocks(identities: list[bytes], segments: Links, identify: Identify) -> Links:
    ids, sizes, starts = array("q"), array("I"), []
    for start, end in zip(segments.starts, (*segments.starts[1:], len(identities)), strict=True):
        starts.append(len(ids))
        for at in range(start, end):
            if (size := len(identities[at])) <= _BLOCK_BYTES:
                ids.append(segments.ids[at])
                sizes.append(size)
            else:
                cut = _cut(identities[at], identify)
                ids += cut.ids
                sizes += cut.sizes
    return Links(ids, sizes, _shared(tuple(starts)))


def _cut(identity: bytes, identify: Identify) -> Links:
    """Tools, instructions and earlier turns come back on every request, and are cut only the first time."""
    if not (kept := _cuts_of(hash(identity), identify)):
        blocks = [identity[at : at + _BLOCK_BYTES] for at in range(0, len(identity), _BLOCK_BYTES)]
        kept.append(Links(array("q", map(identify, blocks)), array("I", map(len, blocks))))
    return kept[0]


@lru_cache(maxsize=512)
def _cuts_of(digest: int, identify: Identify) -> list[Links]:
    """A place for them, found by digest, since the proxy keeps no text."""
    return []


def _media_sizes(segments: Sequence[Segment], kinds: Sequence[str]) -> list[tuple[int, int]]:
    """The length of base64 says little about tokens."""
    if "image" not in kinds and "document" not in kinds:
        return []
    return [
        (index, _IMAGE_BYTES if segment.kind == "image" else max(_IMAGE_BYTES, len(segment.identity) // 16))
        for index, segment in enumerate(segments)
        if segment.kind == "image" or (segment.kind == "document" and b" " not in segment.identity[200:1000])
    ]


def _keeps_thinking(request: Request, rules: Rules) -> bool:
    edits = _lookup(request.settings, "context_management.edits")
    return rules.keeps_thinking or b"clear_thinking" in msgspec.json.encode(edits)


def _past_thinking(segments: Sequence[Segment]) -> list[int]:
    """Older models drop thinking at the next user turn that is not a tool's result."""
    tool_turns = {segment.message for segment in segments if segment.kind == "tool_result"}
    turns = [
        i
        for i, segment in enumerate(segments)
        if segment.role == "user" and segment.message not in tool_turns
    ]
    return [index for index in range(max(turns, default=0)) if segments[index].kind == "thinking"]


def _implied_settings(segments: Sequence[Segment], kinds: Sequence[str], tool_count: int) -> dict[str, Any]:
    """Features that are on by their presence, and void part of Anthropic's prefix as a setting does."""
    implied: dict[str, Any] = {}
    tools = [segment.value for segment in segments[:tool_count]]
    web = [i for i, tool in enumerate(tools) if "type" in tool and str(tool["type"]).startswith("web_")]
    if web:
        implied |= {"web_tools": [tools[index] for index in web], "web_tool_indexes": web}
    if "image" in kinds:
        implied["images"] = True
    if "document" in kinds and any(_lookup(segment.value, "citations.enabled") for segment in segments):
        implied["citations"] = True
    return implied


def _markers(request: Request, rules: Rules) -> tuple[tuple[int, float], ...]:
    if rules.matching == "prefix":
        return ()
    openai = rules.matching == "message-ends"
    markers: dict[int, float] = {}
    for marker in request.markers:
        if (marker.style == "prompt_cache_breakpoint") == openai:
            markers[marker.segment] = max(marker.ttl_s, markers.get(marker.segment, 0))
    return tuple(markers.items())


def _message_ends(segments: Sequence[Segment], first_message: int) -> tuple[int, ...]:
    """The end of the opening instructions, of each user message, and of each run of tool results."""
    ends = [first_message - 1] if first_message and segments[first_message - 1].message is not None else []
    for index in range(first_message, len(segments)):
        this, after = segments[index], segments[index + 1] if index + 1 < len(segments) else None
        if this.kind == "tool_result" or this.role == "tool":
            if not (after and (after.kind == "tool_result" or after.role == "tool")):
                ends.append(index)
        elif this.role == "user" and not (after and after.message == this.message):
            ends.append(index)
    return tuple(ends)


def _unasked_ttl_s(settings: Mapping[str, Any], rules: Rules) -> float:
    asked = _lookup(settings, "prompt_cache_options.ttl") or settings.get("prompt_cache_retention")
    if not isinstance(asked, str):
        return rules.default.seconds
    named = (lifetime for lifetime in rules.lifetimes if lifetime.name == asked.replace("-", "_"))
    return next(named, rules.default).seconds


def _prefix_settings(
    settings: Mapping[str, Any], rules: Rules, identify: Identify
) -> tuple[tuple[str, int], ...]:
    if _top_level_names(rules).isdisjoint(settings):
        return ()
    present = (name for name in rules.settings if name in settings or name.partition(".")[0] in settings)
    return tuple(
        (name, identify(msgspec.json.encode((name, value))))
        for name in present
        if (value := _lookup(settings, name)) is not None and value != rules.defaults.get(name)
    )


@lru_cache(maxsize=256)
def _top_level_names(rules: Rules) -> frozenset[str]:
    return frozenset(top for name in rules.settings for top in (name, name.partition(".")[0]))


def _key(settings: Mapping[str, Any], identify: Identify) -> int:
    keys = list(map(settings.get, _KEY_SETTINGS))
    return identify(msgspec.json.encode(keys)) if any(keys) else 0


def _lookup(fields: Any, path: str) -> Any:
    """Follow a dotted path, which may also be a key as it stands."""
    if not isinstance(fields, dict):
        return None
    if path in fields:
        return fields[path]
    head, _, rest = path.partition(".")
    return _lookup(fields[head], rest) if rest and head in fields else None
