"""Decodes and parses a log's tool definitions once. They are half of an agent's log, and rarely change."""

import os
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from reprefix.chat.request import Document, Request
from reprefix.formats import Format

_KEY = b'"tools":'
_STAND_IN = os.urandom(16).hex()
_STAND_IN_JSON = msgspec.json.encode(_STAND_IN)
_KEPT, _LONGEST = 48, 400_000
_PATIENCE = 16  # after this many lines in a row with no known list, only every such line is searched


class ToolList(list[Any]):
    """Many bodies share it, so nobody changes it."""

    def __init__(self, tools: list[Any], raw: bytes) -> None:
        super().__init__(tools)
        self.raw = raw
        self.parsed: dict[str, Request] = {}


class _Body(msgspec.Struct):
    tools: msgspec.Raw = msgspec.Raw()


class _Line(_Body):
    request: _Body | None = None


class ToolLists:
    """The lists that the last lines held, as bytes and as values."""

    def __init__(self) -> None:
        self._known: deque[ToolList] = deque(maxlen=_KEPT)
        self._strangers = 0

    def decode(self, line: bytes) -> Any:
        """The same value and errors as `msgspec.json.decode`."""
        self._strangers += 1
        if (self._strangers > _PATIENCE and self._strangers % _PATIENCE) or (key := line.find(_KEY)) < 0:
            return msgspec.json.decode(line)
        start = key + len(_KEY) + line.startswith(b" ", key + len(_KEY))
        for tools in self._known:
            if line.startswith(tools.raw, start) and (record := _around(tools, line, start)):
                self._strangers = 0
                return record
        record = msgspec.json.decode(line)
        with suppress(msgspec.ValidationError):
            found = msgspec.json.decode(line, type=_Line)
            raw, body = bytes((found.request or found).tools), record.get("request", record)
            if raw.startswith(b"[") and body and len(raw) <= _LONGEST:
                body["tools"] = ToolList(body["tools"], raw)
                self._known.appendleft(body["tools"])
        return record


def _around(tools: ToolList, line: bytes, start: int) -> Any:
    """The record, unless that key proves to lie elsewhere than in its body."""
    view = memoryview(line)
    record = msgspec.json.decode(_STAND_IN_JSON.join((view[:start], view[start + len(tools.raw) :])))
    body = record.get("request", record) if type(record) is dict else None
    if type(body) is not dict or body.get("tools") != _STAND_IN:
        return None
    body["tools"] = tools
    return record


def parse(form: Format, body: Document, url: str) -> Request:
    """The same request as `form.parse`."""
    tools = body.get("tools")
    if type(tools) is not ToolList:
        return form.parse(body, url)
    body = body | {"tools": list(tools)}  # strict readers take plain JSON only
    if form.name not in ("anthropic", "chat", "responses"):
        return form.parse(body, url)
    if (head := tools.parsed.get(form.name)) is None:
        head = tools.parsed[form.name] = form.parse({"tools": list(tools), "messages": []})
    if not head.segments or (head.markers and "prompt_cache_options" in body):
        return form.parse(body, url)
    rest = form.parse(
        body | {"tools": [{}]}, url
    )  # one stand-in takes any marker that falls on the last tool
    moved = [replace(marker, segment=marker.segment + len(head.segments) - 1) for marker in rest.markers]
    segments = [*head.segments, *rest.segments[1:]]
    return replace(rest, body=body, segments=segments, markers=[*head.markers, *moved])
