"""Strict reading of a request's objects, with errors that name the field."""

import base64
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar, cast

from reprefix.chat.request import Document, Location, json_path
from reprefix.errors import InvalidInputError, UnsupportedError
from reprefix.formats.documents import expect, invalid
from reprefix.formats.parsers import camel

Value = TypeVar("Value")
Word = TypeVar("Word", bound=str)

_TYPES: Mapping[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}


class Fields:
    """One object of a request. A null field counts as absent. It remembers which fields were asked for."""

    def __init__(self, value: Any, at: Location = (), either_case: bool = False) -> None:
        self.at = at
        self.raw: Document = expect(value, dict, at)
        self._either_case = either_case
        self._names = {camel(key) if either_case else key: key for key, v in value.items() if v is not None}
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def where(self, name: str) -> Location:
        return (*self.at, self._names.get(name, name))

    def any(self, name: str) -> Any:
        self._asked.add(name)
        return self.raw[self._names[name]] if name in self else None

    def get(self, name: str, kind: type[Value]) -> Value | None:
        value = self.any(name)
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)  # Google's SDK sends topK as 40.0
        if value is not None and type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.invalid(name, f"must be {_TYPES[kind]}")
        return cast("Value | None", value)

    def need(self, name: str, kind: type[Value]) -> Value:
        value = self.get(name, kind)
        if value is None:
            raise self.invalid(name, "is required")
        return value

    def word(self, name: str, words: Collection[Word], default: Word | None = None) -> Word:
        """One of a few words. It is required unless there is a default."""
        value = self.need(name, str) if default is None else self.get(name, str) or default
        if value not in words:
            raise self.invalid(name, f"must be one of {', '.join(words)}")
        return cast(Word, value)

    def strings(self, name: str) -> tuple[str, ...]:
        """A list of strings, or a lone one."""
        values = [self.any(name)] if isinstance(self.any(name), str) else self.get(name, list) or []
        return tuple(expect(value, str, (*self.where(name), index)) for index, value in enumerate(values))

    def child(self, name: str) -> "Fields":
        """A nested object, which is empty if it is absent."""
        return Fields(self.get(name, dict) or {}, self.where(name), self._either_case)

    def children(self, name: str) -> Iterator["Fields"]:
        if self._either_case and isinstance(self.any(name), dict):  # Gemini takes one for a list of one
            yield self.child(name)
            return
        for index, value in enumerate(self.get(name, list) or []):
            yield Fields(value, (*self.where(name), index), self._either_case)

    def binary(self, name: str, text: str | None = None) -> bytes:
        """Base64 in either alphabet: the field's, or `text` where that is only part of the field."""
        encoded = "".join((self.need(name, str) if text is None else text).split()).rstrip("=")
        try:
            return base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
        except ValueError:
            raise self.invalid(name, "is not valid base64") from None

    def only(self, name: str, *values: Any) -> None:
        """Take a field only at the values that ask for nothing."""
        if name in self and self.any(name) not in values:
            taken = " or ".join(map(json.dumps, values))
            raise self.unsupported(name, f"any value but {taken}" if values else "this field")

    def finish(self, *harmless: str) -> None:
        """Refuse any field that nobody asked for, apart from those that cannot change the reply."""
        for name in self._names:
            if name not in self._asked and name not in harmless:
                raise self.unsupported(name, "this field")

    def invalid(self, name: str, problem: str) -> InvalidInputError:
        return invalid(self.where(name), problem)

    def unsupported(self, name: str, feature: str) -> UnsupportedError:
        path = json_path(self.where(name))
        return UnsupportedError(f"{path}: {feature} is not supported by this server", path)
