"""Turns what the user gives into text and JSON that are the same in any process."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

import msgspec

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import encode, without

MAX_DEPTH = 100

Texts = str | Iterable[str] | Mapping[str, str]
"""One text, several, or several by title."""

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
_SET_AT_RENDERING = ("type", "name", "description", "cache_control", *_SCHEMA_KEYS)


def plain(value: Any, path: str, depth: int = 0) -> Any:
    """JSON data, with sets sorted and with keys in their author's order."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"{path[:80]}… is nested more than {MAX_DEPTH} deep", path)
    if isinstance(value, Mapping):
        return {text_of(key, path): plain(item, f"{path}.{key}", depth + 1) for key, item in value.items()}
    if isinstance(value, Set | list | tuple):
        items = [plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
        return sorted(items, key=encode) if isinstance(value, Set) else items
    if hasattr(value, "model_dump"):
        return plain(_dumped(value), path, depth + 1)
    if isinstance(value, str):
        return "".join(value)  # a subclass's own str() may differ
    try:
        return plain(msgspec.to_builtins(value, order="deterministic"), path, depth + 1)
    except (TypeError, RecursionError) as error:
        raise InvalidInputError(f"{path} has no steady text form: {error}", path) from None


def _dumped(model: Any) -> Any:
    """A Pydantic object, as the SDKs' are, or a Pydantic class, which stands for its schema."""
    if isinstance(model, type):
        return model.model_json_schema()  # type: ignore[attr-defined]
    dump = partial(model.model_dump, exclude_none=True, by_alias=True, warnings=False)
    return _with_sets_sorted(dump(mode="json"), dump(mode="python"))


def _with_sets_sorted(data: Any, typed: Any) -> Any:
    """Pydantic writes a set as a list in the order of its hashes."""
    if isinstance(data, dict) and isinstance(typed, dict) and len(data) == len(typed):
        return dict(zip(data, map(_with_sets_sorted, data.values(), typed.values()), strict=True))
    if isinstance(data, list) and isinstance(typed, list | tuple) and len(data) == len(typed):
        return list(map(_with_sets_sorted, data, typed))
    return sorted(data, key=encode) if isinstance(data, list) and isinstance(typed, Set) else data


def text_of(value: Any, path: str) -> str:
    data = plain(value, path)
    try:
        return data if isinstance(data, str) else encode(data).decode()
    except UnicodeError:
        raise InvalidInputError(f"{path} holds half of a surrogate pair", path) from None


def facts(value: str | Mapping[str, Any] | None, path: str) -> str:
    """A mapping becomes a line for each key. They are sorted, because its order may have come from a set."""
    if not isinstance(value, Mapping):
        return "" if value is None else text_of(value, path)
    lines = (f"{text_of(key, path)}: {text_of(item, f'{path}.{key}')}" for key, item in value.items())
    return "\n".join(sorted(lines))


def listed(items: Any, path: str) -> list[Any]:
    """A sequence or iterator as it is, and a set in sorted order."""
    if isinstance(items, Set):
        return list(plain(items, path))
    if isinstance(items, str | Mapping):
        return [items]
    if not isinstance(items, Iterable) or isinstance(items, bytes):
        raise InvalidInputError(f"{path} must be a list, not {type(items).__name__}", path)
    if type(items).__name__ == "set_iterator":
        return listed(set(items), path)
    return list(items)


def texts(given: Texts, path: str) -> list[str]:
    if isinstance(given, Mapping):
        return sorted(f"# {text_of(title, path)}\n\n{text_of(text, path)}" for title, text in given.items())
    found = (text_of(text, f"{path}[{index}]") for index, text in enumerate(listed(given, path)))
    return [text for text in found if text.strip()]


def tagged(tag: str, text: str) -> str:
    """Engines join blocks in different ways, so each block shows its own ends. The text cannot close it."""
    inert = re.sub(f"</(?={tag})", r"<\\/", text, flags=re.IGNORECASE)
    return f"<{tag}>\n{inert}\n</{tag}>\n"


def example(given: str | Sequence[Any], path: str) -> str:
    if isinstance(given, list | tuple) and len(given) == 2:
        return tagged("example", f"User: {text_of(given[0], path)}\nAssistant: {text_of(given[1], path)}")
    return tagged("example", text_of(given, path))


def tools(given: Iterable[Any]) -> list[Document]:
    """Functions in any API's spelling become {name, description, parameters, …}, sorted by name.

    A provider's own tool, such as web search, has no `parameters` here and stays as it was given.
    """
    found = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(listed(given, "tools"))]
    names = [tool["name"] for tool in found if "name" in tool]
    if len(set(map(str, names))) < len(names):
        raise InvalidInputError(f"two tools are named {max(names, key=names.count)!r}", "tools")
    return sorted(found, key=lambda tool: (str(tool.get("name", "")), encode(tool)))


def _tool(given: Any, path: str) -> Document:
    tool = plain(given.to_dict() if hasattr(given, "to_dict") else given, path)
    tool = tool.get("function", tool) if isinstance(tool, dict) else tool
    if not isinstance(tool, dict) or tool.keys() & {"function_declarations", "functionDeclarations"}:
        raise InvalidInputError(f"{path} must be one tool: a dict with a name and a schema", path)
    schema = next((tool[key] for key in _SCHEMA_KEYS if key in tool), None)
    if schema is None and not ("name" in tool and tool.get("type", "function") == "function"):
        return without(tool, "cache_control")
    if not isinstance(tool.get("name"), str) or not isinstance(schema or {}, dict):
        raise InvalidInputError(f"{path} needs a name, and a schema that is a dict", path)
    described = {"description": tool["description"]} if tool.get("description") else {}
    # MCP's other fields, such as `annotations`, are for the client, and the APIs refuse them.
    options = {} if "inputSchema" in tool else dict(sorted(without(tool, *_SET_AT_RENDERING).items()))
    parameters = schema or {"type": "object", "properties": {}}
    return {"name": tool["name"], **described, "parameters": parameters, **options}
