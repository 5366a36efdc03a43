"""The parts of a request that every API has, under different names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from reprefix.chat.generation import Part, Role, Tool, ToolChoice, ToolResult, Turn
from reprefix.chat.request import Document, FormatName, Location, json_path
from reprefix.chat.sampling import Sampling
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import invalid
from reprefix.formats.markers import MAX_MARKERS, check_markers
from reprefix.formats.registry import FORMATS
from reprefix.formats.serving.fields import Fields

Marks = Mapping[Location, int]
"""For each place in a request, the longest lifetime that a marker at or under it asks for."""

ANY_OBJECT: Document = {"type": "object"}

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_NUMBERS: Mapping[str, type] = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "seed": int,
    "ignore_eos": bool,
}


def read_marks(name: FormatName, body: Document) -> Marks:
    request = FORMATS[name].parse(body)
    check_markers(request)
    marks: dict[Location, int] = {}
    for marker in request.markers[-MAX_MARKERS:]:
        location = request.segments[marker.segment].location
        for depth in range(1, len(location) + 1):
            marks[location[:depth]] = max(marker.ttl_s, marks.get(location[:depth], 0))
    return marks


def read_sampling(fields: Fields, names: Mapping[str, str], **given: Any) -> Sampling:
    """Read the numbers that all APIs take. `names` has an API's own names for any of `Sampling`'s fields."""
    values = {name: fields.get(names.get(name, name), kind) for name, kind in _NUMBERS.items()} | given
    if values["top_k"] == -1:  # vLLM's way to keep every token
        values["top_k"] = 0
    try:
        return Sampling(**{name: value for name, value in values.items() if value is not None})
    except InvalidInputError as error:
        path = json_path(fields.where(names.get(str(error.path), str(error.path))))
        raise InvalidInputError(str(error).replace(str(error.path), path, 1), path) from None


def read_tool(fields: Fields, schema: Document | None, ttl_s: int | None = None) -> Tool:
    if not _TOOL_NAME.fullmatch(name := fields.need("name", str)):
        raise fields.invalid("name", "must be 1 to 128 letters, digits or any of _ - . : /")
    if schema and schema.get("type", "object") != "object":
        raise invalid(fields.at, "a tool's schema must be of type object")
    if fields.get("defer_loading", bool):
        raise fields.unsupported("defer_loading", "deferred loading of tools")
    return Tool(
        name,
        fields.get("description", str) or "",
        schema or {"type": "object", "properties": {}},
        bool(fields.get("strict", bool)),
        ttl_s,
    )


def checked_choice(choice: ToolChoice, tools: tuple[Tool, ...], at: Location) -> ToolChoice:
    names = {tool.name for tool in tools}
    if len(names) < len(tools):
        raise invalid(("tools",), "tool names must be unique")
    for name in choice.allowed or ():
        if name not in names:
            raise invalid(at, f"no tool is named {name!r}")
    if choice.mode == "required" and (not tools or choice.allowed == ()):
        raise invalid(at, "a tool call is required, but there is no tool to call")
    return replace(choice, mode="none", allowed=None) if choice.allowed == () else choice


def into_turns(parts: Iterable[tuple[Role, Part]]) -> Iterator[Turn]:
    """Join each run of one role's parts into a turn. A tool's result is a turn of its own."""
    for (role, results), run in groupby(parts, lambda pair: (pair[0], isinstance(pair[1], ToolResult))):
        if results:
            yield from (Turn("tool", (part,)) for _, part in run)
        else:
            yield Turn(role, tuple(part for _, part in run))
