"""Reads the values that producers spell in several ways."""

from datetime import UTC, datetime
from typing import Any

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.logs.files import decode_line

_LATEST_S = 1e10  # the year 2286


def moment(value: Any) -> float | None:
    """Seconds since the epoch, from ISO 8601, an HTTP date or a count of s, ms, µs or ns. No zone is UTC."""
    if value is None or value == "":
        return None
    try:
        seconds = _from_text(value.strip()) if isinstance(value, str) else float(value)
    except (ValueError, TypeError, OverflowError):
        seconds = -1
    for unit in (1, 1e3, 1e6, 1e9):
        if 0 <= seconds / unit < _LATEST_S:
            return seconds / unit
    raise InvalidInputError(f"the time {str(value)[:40]!r} is neither ISO 8601 nor a count since the epoch")


def _from_text(text: str) -> float:
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    try:
        when = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

        when = parsedate_to_datetime(text)
    return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()


def duration(value: Any, per_second: int = 1) -> float | None:
    """A span in seconds, if the value is a plausible one."""
    return value / per_second if type(value) in (int, float) and 0 <= value < _LATEST_S else None


def elapsed(start: float | None, end: Any) -> float | None:
    until = moment(end)
    return None if start is None or until is None else duration(until - start)


def label(*candidates: Any) -> str:
    """The first candidate that names something."""
    for value in candidates:
        if value and isinstance(value, (str, int)):
            return str(value)
    return ""


def embedded(value: Any) -> Any:
    """Decode JSON that a producer stored as a string. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            found = decode_line(value.encode())
        except InvalidInputError:
            return value
        return found[0] if len(found) == 1 else value
    return value


def document(value: Any) -> Document:
    """An object, which may be stored as a string, or else an empty one."""
    value = embedded(value)
    return value if isinstance(value, dict) else {}


def documents(value: Any) -> list[Document]:
    """The objects in a list, which may be stored as a string."""
    value = embedded(value)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
