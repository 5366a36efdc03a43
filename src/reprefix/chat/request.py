"""A request as a cache sees it: settings, then the prompt's segments in the order that the model reads them.

A long conversation has thousands of segments, so they are msgspec structs that point into the original
document and work out everything else on demand.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Document = dict[str, Any]
"""A decoded JSON object, with its keys in their original order."""

Location = tuple[str | int, ...]
"""The keys and indexes that lead from a document's root to a value."""

FormatName = Literal["anthropic", "chat", "responses", "completions", "gemini", "converse"]
Section = Literal["tools", "system", "messages"]
Kind = Literal["tool", "text", "image", "document", "tool_call", "tool_result", "thinking", "opaque"]
MarkerStyle = Literal["cache_control", "prompt_cache_breakpoint", "cachePoint"]


def json_path(location: Location) -> str:
    """Spell a location as `messages[2].content[0]`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).removeprefix(".")


class Segment(Struct, frozen=True, gc=False):
    """One tool, block or part. Two segments read the same to a model if their identities are equal.

    The identity holds the role and the content. It leaves out cache markers, keeps key order, and is the same
    for a string as for one text block. It is as long as the content: hash it before you keep it.
    """

    section: Section
    role: str  # "user", "assistant", "system", "developer" or "tool"; empty for a tool's definition
    kind: Kind
    location: Location
    value: Any  # what stands at that location, without markers: a string or an object
    identity: bytes
    markable: bool  # whether the API takes a cache marker here

    @property
    def path(self) -> str:
        return json_path(self.location)

    @property
    def message(self) -> int | None:
        """The index of the message or input item that holds this segment, if one does."""
        in_message = len(self.location) > 1 and self.location[0] in ("messages", "contents", "input")
        return int(self.location[1]) if in_message else None

    @property
    def text(self) -> str | None:
        """The text of a string or a text block."""
        text = self.value.get("text") if isinstance(self.value, dict) else self.value
        return text if isinstance(text, str) else None


class Marker(Struct, frozen=True, gc=False):
    """A request to cache the prompt up to the end of a segment."""

    segment: int  # an index into the request's segments
    ttl_s: int  # with the API's default filled in
    style: MarkerStyle
    location: Location  # of the marker itself
    automatic: bool = False  # given at top level, and so put on the last segment that takes one


class Request(Struct, frozen=True, kw_only=True):
    """A parsed request. `body` is the original, which parsing neither copies nor changes."""

    format: FormatName
    model: str  # from the body or the URL; empty if neither names one
    segments: Sequence[Segment]
    markers: Sequence[Marker]  # in prompt order; a segment with nested blocks may have several
    settings: Mapping[str, Any]  # every other field, by its path: "tool_choice", "toolConfig.toolChoice"
    stream: bool
    body: Document
