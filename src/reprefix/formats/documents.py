"""Decoding, encoding and editing JSON documents."""

from typing import Any, TypeVar

import msgspec

from reprefix.chat.request import Document, Location, json_path
from reprefix.errors import InvalidInputError

Shape = TypeVar("Shape")

_SHAPES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}

encode = msgspec.json.Encoder().encode


def decode(raw: bytes | str) -> Document:
    """Decode a JSON object, keeping its key order."""
    try:
        document = msgspec.json.decode(raw)
    except RecursionError:
        raise InvalidInputError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInputError("the body must be a JSON object")
    return document


def invalid(location: Location, problem: str) -> InvalidInputError:
    path = json_path(location)
    return InvalidInputError(f"{path}: {problem}", path)


def expect(value: Any, shape: type[Shape], location: Location) -> Shape:
    if not isinstance(value, shape):
        raise invalid(location, f"must be {_SHAPES[shape]}")
    return value


def dig(value: Any, *keys: str) -> Any:
    """The value under nested keys, or None if there is none."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def without(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def get(document: Any, location: Location) -> Any:
    for step in location:
        document = document[step]
    return document


def put(document: Any, location: Location, value: Any) -> Any:
    """A copy of `document` with `value` at `location`. It shares everything off that path."""
    if not location:
        return value
    step, edited = location[0], document.copy()
    edited[step] = put(document[step], location[1:], value) if location[1:] else value
    return edited
