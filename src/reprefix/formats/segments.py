"""Collects a request's segments and markers, for the parsers of every format.

`Splitter.content` runs for each block of each request in the proxy and the audit, so it stays flat.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from reprefix.chat.request import Document, Kind, Location, Marker, MarkerStyle, Section, Segment
from reprefix.formats.documents import dig, encode, expect, without

TTLS: Mapping[MarkerStyle, Mapping[str, int]] = {
    "cache_control": {"5m": 300, "1h": 3600},
    "cachePoint": {"5m": 300, "1h": 3600},
    "prompt_cache_breakpoint": {"30m": 1800, "12h": 43200},
}
"""The lifetimes that each style of marker can ask for, the default first."""

BlockTypes = Mapping[str, tuple[Kind, bool]]
"""For each `type` of block that a format knows: its kind, and whether it takes a marker."""

_UNKNOWN: tuple[Kind, bool] = ("opaque", False)
_BILLING_LINE = "x-anthropic-billing-header:"


def is_billing_line(text: Any) -> bool:
    """Whether this is the system block that Claude Code changes on each request and Anthropic drops."""
    return isinstance(text, str) and text.startswith(_BILLING_LINE)


def flattened(block: Document, key: str) -> Document:
    """The block with a lone inner text block as a string, which reads the same."""
    inner = block[key]
    if len(inner) == 1 and isinstance(text := dig(inner[0], "text"), str) and len(inner[0]) == 2:
        return {**block, key: text}
    return block


class Splitter:
    def __init__(self, body: Document, types: BlockTypes) -> None:
        self.segments: list[Segment] = []
        self.markers: list[Marker] = []
        self._body = body
        self._types = types

    def tools(self, tools: Any, at: Location) -> None:
        add, markable = self.segments.append, "tool" in self._types
        for index, tool in enumerate(expect(tools or [], list, at)):
            where = (*at, index)
            if type(tool) is not dict:
                expect(tool, dict, where)
            if tool.get("defer_loading"):  # out of the prefix until a search brings it into the conversation
                continue
            if "cache_control" in tool or "prompt_cache_breakpoint" in tool:
                tool = self.unmarked(tool, where)
            add(Segment("tools", "", "tool", where, tool, encode(tool), markable))

    def whole(
        self,
        section: Section,
        role: str,
        kind: Kind,
        at: Location,
        value: Any,
        markable: bool = False,
        plain: Any = None,
    ) -> None:
        """Add a value identified by its JSON, or by that of `plain`, the part which the model reads."""
        identity = encode((role, value if plain is None else plain))
        self.segments.append(Segment(section, role, kind, at, value, identity, markable))

    def forbid_marker(self) -> None:
        """The last segment stands where the API takes no marker."""
        if self.segments:
            self.segments[-1] = replace(self.segments[-1], markable=False)

    def content(self, section: Section, role: str, at: Location, content: Any, opening: bytes = b"") -> None:
        """Add a string or a list of typed blocks. `opening` is what the model reads ahead of the first."""
        add, head = self.segments.append, encode(role)
        text_kind: Kind = "tool_result" if role == "tool" else "text"
        if type(content) is str:
            identity = b"%b%b=%b" % (opening, head, content.encode())
            add(Segment(section, role, text_kind, at, content, identity, bool(content.strip())))
            return
        for index, block in enumerate(content if type(content) is list else expect(content, list, at)):
            where = (*at, index)
            if type(block) is not dict:
                expect(block, dict, where)
            if nests := type(block.get("content")) is list:
                block = self.nested(block, "content", where)
            if "cache_control" in block or "prompt_cache_breakpoint" in block:
                block = self.unmarked(block, where)
            name = block.get("type")
            kind, markable = self._types.get(name, _UNKNOWN) if type(name) is str else _UNKNOWN
            if kind == "text" and type(text := block.get("text")) is str and not block.get("citations"):
                if section == "system" and is_billing_line(text):
                    self._move_markers_back()
                    continue
                identity = b"%b%b=%b" % (opening, head, text.encode())
                kind, markable = text_kind, markable and bool(text.strip())
            else:
                identity = opening + head + encode(flattened(block, "content") if nests else block)
            add(Segment(section, role, kind, where, block, identity, markable))
            opening = b""

    def nested(self, block: Document, key: str, at: Location) -> Document:
        """A block with the markers taken off its inner blocks."""
        inner = [
            self.unmarked(part, (*at, key, index)) if isinstance(part, dict) else part
            for index, part in enumerate(block[key])
        ]
        return {**block, key: inner}

    def unmarked(self, block: Document, at: Location) -> Document:
        """Take any marker off a block, and note it for the segment that is added next."""
        for style in ("cache_control", "prompt_cache_breakpoint"):
            if style in block:
                self.mark(len(self.segments), style, block[style], (*at, style))
                block = without(block, style)
        return block

    def mark(
        self, segment: int, style: MarkerStyle, marker: Any, at: Location, automatic: bool = False
    ) -> None:
        if marker is None or segment < 0:
            return
        ttl = expect(marker, dict, at).get("ttl")
        if style == "prompt_cache_breakpoint":
            ttl = ttl or dig(self._body, "prompt_cache_options", "ttl")
        ttl_s = TTLS[style].get(str(ttl), min(TTLS[style].values()))
        self.markers.append(Marker(segment, ttl_s, style, at, automatic))

    def mark_automatically(self) -> None:
        """Put a top-level `cache_control` on the last segment that takes one."""
        if (marker := self._body.get("cache_control")) is not None:
            last = next((i for i in reversed(range(len(self.segments))) if self.segments[i].markable), -1)
            self.mark(last, "cache_control", marker, ("cache_control",), automatic=True)

    def _move_markers_back(self) -> None:
        """A block that is left out hands its marker to the segment before it."""
        if self.markers and self.markers[-1].segment == len(self.segments):
            marker = self.markers.pop()
            if self.segments:
                self.markers.append(replace(marker, segment=marker.segment - 1))
