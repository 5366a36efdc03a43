"""Finds log files, and splits each into JSON values: a line at a time, or as documents that span lines."""

import gzip
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from reprefix.errors import InvalidInputError
from reprefix.logs.tool_lists import ToolLists

Stream: TypeAlias = "io.BufferedReader[Any] | gzip.GzipFile"

STDIN = "-"
MAX_VALUE_BYTES = 512 << 20

_BOM = b"\xef\xbb\xbf"
_CHUNK = 1 << 20
_LOG_NAME = re.compile(r"\.(jsonl?|ndjson|har|log|gz)(\.\d+)?$", re.IGNORECASE)
_TIME_PREFIX = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+\s+")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")
_DOCUMENT_START = re.compile(rb'\s*(\[\s*[{\]]|\{\s*\n|\{[^\n]*[,{\[]\s*\n[ \t]+["{])')
_LENIENT = json.JSONDecoder()


class Value(msgspec.Struct, frozen=True, gc=False):
    line: int
    value: Any  # or the InvalidInputError that says why there is none
    span: tuple[int, int] | None = None  # offset and length, where the value is a whole line


def agent_folders() -> list[Path]:
    """The folders where coding agents keep their logs on this machine."""
    home = Path.home()
    claude = [Path(os.environ.get("CLAUDE_CONFIG_DIR") or home / ".claude"), home / ".config" / "claude"]
    codex = Path(os.environ.get("CODEX_HOME") or home / ".codex")
    folders = [*(each / "projects" for each in claude), codex / "sessions", codex / "archived_sessions"]
    return [folder for folder in folders if folder.is_dir()]


def find_files(path: str) -> tuple[list[str], int]:
    """The logs at a path, and how many other files a folder holds."""
    try:
        if path != STDIN:
            Path(path).stat()
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if path == STDIN or not Path(path).is_dir():
        return [path], 0
    files = sorted(str(file) for file in Path(path).rglob("*") if file.is_file())
    logs = [file for file in files if _LOG_NAME.search(file)]
    return logs, len(files) - len(logs)


@contextmanager
def open_log(path: str) -> Iterator[tuple[Stream, Stream]]:
    """The file's content, and the file itself. They differ if it is compressed."""
    with ExitStack() as stack:
        source = (
            sys.stdin.buffer if path == STDIN else stack.enter_context(Path(path).open("rb", buffering=0))
        )
        stored = io.BufferedReader(source, _CHUNK)  # type: ignore[type-var]
        stack.callback(stored.detach)
        if stored.peek(2)[:2] == b"\x1f\x8b":
            yield stack.enter_context(gzip.GzipFile(fileobj=stored)), stored
        else:
            yield stored, stored


def values(stream: Stream) -> Iterator[Value]:
    offset = len(stream.read(len(_BOM))) if stream.peek(3).startswith(_BOM) else 0
    head = stream.peek(_CHUNK)[:4096]
    if head.startswith(b"PAR1"):
        raise InvalidInputError("it is a Parquet file: export it as JSONL")
    if b"\0" in head[:64]:
        raise InvalidInputError("it is not UTF-8 text")
    return _documents(stream) if _DOCUMENT_START.match(head) else _lines(stream, offset)


def decode_line(line: bytes, decode: Callable[[bytes], Any] = msgspec.json.decode) -> list[Any]:
    """The values on a line. Bedrock's exports put a time before them, or several in a row."""
    try:
        return [decode(line)]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    try:
        text = line.decode().strip().removeprefix("\ufeff")
        found, position = [], prefix.end() if (prefix := _TIME_PREFIX.match(text)) else 0
        while position < len(text):
            value, position = _decode_at(text, position)
            found.append(value)
            position = _skip(text, position)
    except (ValueError, RecursionError) as error:
        raise _unreadable(error) from None
    return found


def _lines(stream: Stream, offset: int) -> Iterator[Value]:
    decode = ToolLists().decode
    for number, line in enumerate(iter(lambda: stream.readline(MAX_VALUE_BYTES), b""), 1):
        if len(line) == MAX_VALUE_BYTES:
            raise InvalidInputError(f"line {number} is longer than {MAX_VALUE_BYTES >> 20} MiB")
        try:
            found = [] if line.isspace() else decode_line(line, decode)
        except InvalidInputError as error:
            found = [error]
        for value in found:
            yield Value(number, value, (offset, len(line)) if len(found) == 1 else None)
        offset += len(line)


def _documents(stream: Stream) -> Iterator[Value]:
    """Objects in a row or in a list, of which only one is held at a time."""
    reader = io.TextIOWrapper(stream, encoding="utf-8")
    text, position, line = "", 0, 1
    try:
        while True:
            start = _skip(text, position)
            line += text.count("\n", position, start)
            try:
                value, position = _decode_at(text, start)
            except (ValueError, RecursionError) as error:
                text, position = text[start:], 0
                if len(text) > MAX_VALUE_BYTES:
                    raise InvalidInputError(f"line {line} starts a value of over 512 MiB") from None
                if more := reader.read(max(_CHUNK, 3 * len(text))):
                    text += more
                    continue
                if text:
                    raise InvalidInputError(f"from line {line} on: {_unreadable(error)}") from None
                return
            yield Value(line, value)
            line += text.count("\n", start, position)
    finally:
        reader.detach()


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _decode_at(text: str, start: int) -> tuple[Any, int]:
    value, end = _LENIENT.raw_decode(text, start)
    # JavaScript cuts strings between the halves of an emoji, and no UTF-8 can hold the half that is left.
    if text.find("\\ud", start, end) >= 0 or text.find("\\uD", start, end) >= 0:
        value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value, end


def _unreadable(error: Exception) -> InvalidInputError:
    if isinstance(error, RecursionError):
        return InvalidInputError("nested too deeply")
    if isinstance(error, UnicodeError):
        return InvalidInputError("not UTF-8 text")
    if isinstance(error, json.JSONDecodeError):
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        return InvalidInputError("cut short" if cut else f"not JSON ({error.msg.removesuffix(' at')})")
    return InvalidInputError("a number is too long")
