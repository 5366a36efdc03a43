"""Narrows a JSON schema to what a model should write. Whatever fits the result fits the original."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_LARGEST = 10**12
_SCALARS = ["string", "number", "boolean", "null"]
# The spacing of `tojson`, so that a call comes back in history with the tokens that the model wrote.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def narrow(schema: Schema, budget_tokens: int | None, *, strict: bool) -> Schema:
    """Give objects no keys but the listed ones and, with a budget, bound what the schema leaves unbounded.

    The smallest models repeat a digit, a phrase or an item until they run out of tokens.
    A keyword that llguidance cannot enforce is an error in a strict schema, and skipped in another.
    """
    schema = deepcopy(schema) | {"x-guidance": _STYLE | {"lenient": not strict}}
    if any(_is_merged(part) for part in _parts(schema)):
        return schema  # narrowing one side of a merge could contradict the other
    for part in _parts(schema):
        listed, required = part.get("properties"), part.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and {*map(str, required)} <= listed.keys():
            part.setdefault("additionalProperties", False)
    if budget_tokens is not None:
        _bound(schema, budget_tokens)
    return schema


def _bound(schema: Schema, budget_tokens: int) -> None:
    items = min(max(budget_tokens // 20, 3), 16)
    for part in list(_parts(schema)):
        _bound_collection(part, items)
    parts = [part for part in _parts(schema) if not part.keys() & {"enum", "const"}]
    shares = sum(("string" in _kinds(part)) + ("maxItems" in part) for part in parts)
    characters = min(max(2 * budget_tokens // max(shares, 1), 32), 1000)
    for part in parts:
        _bound_scalar(part, characters)


def _bound_collection(part: Schema, items: int) -> None:
    if "array" in _kinds(part):
        part.setdefault("maxItems", _least(part, "minItems") + items)
        if part.get("items", {}) == {}:
            part["items"] = {"type": _SCALARS}
    if "object" in _kinds(part) and not part.keys() & {"properties", "patternProperties", "required"}:
        values = part.get("additionalProperties", True)
        part["patternProperties"] = {"^.{1,32}$": {"type": _SCALARS} if values in (True, {}) else values}
        part["additionalProperties"] = False
        part.setdefault("maxProperties", _least(part, "minProperties") + items)


def _bound_scalar(part: Schema, characters: int) -> None:
    if "string" in _kinds(part) and not part.keys() & {"pattern", "format"}:
        part.setdefault("maxLength", _least(part, "minLength") + characters)
    limits = [value for keyword, value in part.items() if keyword.lower().endswith(("minimum", "maximum"))]
    if all(isinstance(limit, int | float) and (limit == 0 or 1e-3 < abs(limit) < 1e9) for limit in limits):
        if "number" in _kinds(part) and all(round(limit, 5) == limit for limit in limits):
            part.setdefault("multipleOf", 0.000001)
        if "number" in _kinds(part) or "integer" in _kinds(part):
            part.setdefault("minimum", -_LARGEST)
            part.setdefault("maximum", _LARGEST)


def _kinds(part: Schema) -> list[Any]:
    kind = part.get("type")
    return kind if isinstance(kind, list) else [kind]


def _least(part: Schema, keyword: str) -> int:
    value = part.get(keyword)
    return value if isinstance(value, int) else 0


def _is_merged(part: Schema) -> bool:
    sides = len(part.keys() & {"properties", "$ref", "anyOf", "oneOf"})
    return sides + (len(part["allOf"]) if isinstance(part.get("allOf"), list) else 0) > 1


def _parts(schema: Any) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            children = list(value.values())
        elif keyword in _LISTS and isinstance(value, list):
            children = value
        else:
            children = [value] if keyword in _SINGLES else []
        for child in children:
            yield from _parts(child)
