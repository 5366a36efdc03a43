"""Tells which program wrote a record, and hands the record to that program's reader."""

from collections.abc import Iterator
from typing import Any

from reprefix.errors import InvalidInputError
from reprefix.formats.documents import dig
from reprefix.logs import exchanges
from reprefix.logs.entry import Outcome


def records(value: Any) -> Iterator[Any]:
    """The records in a value: itself, or those in the envelope that it is."""
    inner = value if isinstance(value, list) else dig(value, "log", "entries")
    yield from inner if isinstance(inner, list) else [value]


class Reader:
    """Reads the records of one file, in order. A file may mix producers."""

    def __init__(self, file: str) -> None:
        self._file = file

    def read(self, record: Any) -> Outcome:
        if not isinstance(record, dict):
            raise InvalidInputError("not a JSON object")
        if "startedDateTime" in record:
            return exchanges.har(record)
        if "custom_id" in record:
            return exchanges.batch(record)
        if "request" in record:
            return exchanges.exchange(record)
        return exchanges.bare(record)
