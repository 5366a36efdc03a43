"""Reads logs from files, folders and standard input, holding one record at a time."""

import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Generic, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from reprefix.chat.request import Request
from reprefix.errors import InvalidInputError
from reprefix.formats import FORMATS, encode
from reprefix.logs.entry import Entry, Origin, Tally
from reprefix.logs.files import STDIN, Value, agent_folders, decode_line, find_files, open_log, values
from reprefix.logs.producers import Reader, records
from reprefix.logs.raw_bodies import pair_files
from reprefix.logs.tool_lists import ToolLists

__all__ = ["Logs", "agent_folders", "reread"]

Item = TypeVar("Item")
Progress = Callable[[int], object]

_PARALLEL_FROM_BYTES = 32 << 20  # below this, starting workers costs more than they save


class _Kept(Struct, Generic[Item], frozen=True, gc=False):
    item: Item
    order: float  # its start, or that of the entry before it
    producer: str
    call_id: str
    detail: tuple[float, ...]  # of two records of one call, the one with more is kept
    truncated: bool


class Logs:
    """The logs at some paths. Use it in a `with` block, which bounds the life of every entry's origin."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.tally = Tally()
        files: dict[Path, str] = {}
        for path in paths:
            found, others = find_files(str(path))
            self.tally.other_files += others
            for file in found:
                files.setdefault(Path(file).resolve(), file)
        self._responses = pair_files(files.values())
        joined = set(self._responses.values())
        self.tally.add(Tally(files=len(joined), records=len(joined), merged=len(joined)))
        self._sizes = {
            file: 0 if file == STDIN else Path(file).stat().st_size
            for file in files.values()
            if file not in joined
        }
        self.total_bytes = sum(self._sizes.values())

    def __enter__(self) -> Self:
        self._spool = TemporaryDirectory(prefix="reprefix-")
        return self

    def __exit__(self, *error: object) -> None:
        self._spool.cleanup()

    def collect(self, condense: Callable[[Entry], Item], progress: Progress | None = None) -> list[Item]:
        """What `condense` keeps of each call, in order of start. `progress` hears of each stretch of bytes.

        Many files are read on all cores, so `condense` and its results must survive pickling. `hash()` is the
        same in all its calls, though perhaps not the caller's.
        """
        calls: dict[object, _Kept[Item]] = {}
        for found, tally in self._read(condense, progress or (lambda _: None)):
            self.tally.add(tally)
            for kept in found:
                key = kept.call_id or len(calls)
                self.tally.merged += key in calls
                if key not in calls or kept.detail > calls[key].detail:
                    calls[key] = kept
        self.tally.entries = len(calls)
        self.tally.truncated = sum(kept.truncated for kept in calls.values())
        self.tally.producers.update(kept.producer for kept in calls.values())
        return [kept.item for kept in sorted(calls.values(), key=lambda kept: kept.order)]

    def _read(
        self, condense: Callable[[Entry], Item], progress: Progress
    ) -> Iterator[tuple[list[_Kept[Item]], Tally]]:
        read = partial(_read_file, self._spool.name, condense)
        workers = min(len(self._sizes), _cores())
        shareable = self.total_bytes - max(self._sizes.values(), default=0)
        if workers < 2 or shareable < _PARALLEL_FROM_BYTES or not all(map(_is_file, self._sizes)):
            yield from (read(file, self._responses.get(file), progress) for file in self._sizes)
            return
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        # Workers forked from one server share its hash seed.
        with ProcessPoolExecutor(workers, get_context("forkserver")) as pool:
            files = self._sizes
            results = pool.map(read, files, map(self._responses.get, files), chunksize=1 + len(files) // 256)
            for size, result in zip(files.values(), results, strict=True):
                progress(size)
                yield result


def reread(origin: Origin, tool_lists: ToolLists | None = None, original: bool = False) -> Request:
    """Parse an entry's request again, so that nobody has to hold every body. See `Entry.original`."""
    try:
        with FileIO(origin.store) as store:
            store.seek(origin.offset)
            line = store.read(origin.length)
        [record] = decode_line(line, tool_lists.decode) if tool_lists else decode_line(line)
    except (OSError, ValueError):
        record = None
    if record is not None and origin.store != origin.file:
        name, model, stream, body, sent = record
        return replace(FORMATS[name].parse(sent if original and sent else body), model=model, stream=stream)
    outcome = Reader(origin.file).read(record) if record else None
    if not isinstance(outcome, Entry) or outcome.request is None:
        raise InvalidInputError(f"{origin.file}:{origin.line} changed or vanished while it was being read")
    return outcome.original if original and outcome.original else outcome.request


def _cores() -> int:
    """Those that workers may use. Windows cannot fork them."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return 1 if sys.platform == "win32" else os.cpu_count() or 1


def _is_file(path: str) -> bool:
    return path != STDIN and Path(path).is_file()


def _read_file(
    spool: str,
    condense: Callable[[Entry], Item],
    file: str,
    response_file: str | None,
    progress: Progress | None = None,
) -> tuple[list[_Kept[Item]], Tally]:
    found: list[_Kept[Item]] = []
    reading, order = _Reading(file, Reader(file, response_file), spool), 0.0
    for entry in reading.entries(progress):
        order = order if entry.start is None else entry.start
        detail, cut = _detail(entry, order) if entry.call_id else (), entry.fidelity == "truncated"
        found.append(_Kept(condense(entry), order, entry.producer, entry.call_id, detail, cut))
    return found, reading.tally


def _detail(entry: Entry, order: float) -> tuple[float, ...]:
    receipt = entry.receipt
    return bool(receipt.usage), bool(entry.request), receipt.output_tokens, bool(receipt.verdict), -order


class _Reading:
    """One pass over one file."""

    def __init__(self, file: str, reader: Reader, spool: str) -> None:
        self.tally = Tally(files=1)
        self._file, self._name = file, "standard input" if file == STDIN else file
        self._reader = reader
        self._spool_folder = spool
        self._spool: IO[bytes] | None = None
        self._stack = ExitStack()
        self._line = 0  # of the last entry

    def entries(self, progress: Progress | None) -> Iterator[Entry]:
        try:
            with self._stack, open_log(self._file) as (content, stored):
                regular, reported = _is_file(self._file), 0
                for value in values(content):
                    yield from self._entries_in(value, seekable=regular and content is stored)
                    if progress and regular and value.line % 32 == 0:
                        progress(stored.tell() - reported)
                        reported = stored.tell()
                if progress and regular:
                    progress(stored.tell() - reported)
        except (InvalidInputError, OSError, EOFError, UnicodeError, zlib.error) as error:
            self.tally.unread_files += 1
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            self.tally.name(f"{self._name}: not read to its end: {getattr(error, 'strerror', None) or cause}")
        if self.tally.bad == self.tally.records > 1:  # one line says enough of a file that is no log
            self.tally.problems[1:] = [f"{self._name}: none of its {self.tally.bad} records could be read"]

    def _entries_in(self, value: Value, seekable: bool) -> Iterator[Entry]:
        for number, record in enumerate(records(value.value), 1):
            alone = record is value.value
            self.tally.records += 1
            try:
                outcome = self._outcome(record)
            except InvalidInputError as error:
                self.tally.bad += 1
                self.tally.name(f"{self._name}:{value.line}{'' if alone else f' (record {number})'}: {error}")
                continue
            if isinstance(outcome, str):
                self.tally.skipped[outcome] += 1
                continue
            line = value.line if alone and value.line > self._line else self.tally.records
            self._line = value.line
            if alone and seekable and value.span:
                yield replace(outcome, origin=Origin(self._file, line, self._file, *value.span))
            else:
                yield replace(outcome, origin=self._spooled(line, outcome))

    def _outcome(self, record: Any) -> Entry | str:
        if isinstance(record, InvalidInputError):
            raise record
        try:
            return self._reader.read(record)
        except RecursionError:
            raise InvalidInputError("nested too deeply") from None

    def _spooled(self, line: int, entry: Entry) -> Origin:
        """Where there is no line to seek to, the body alone goes to a private file: no header, no URL."""
        request, sent = entry.request, entry.original and entry.original.body
        if request is None:
            return Origin(self._name, line)
        if self._spool is None:
            path = Path(self._spool_folder, os.urandom(16).hex())
            self._spool = self._stack.enter_context(path.open("wb"))
        offset = self._spool.tell()
        length = self._spool.write(
            encode((request.format, request.model, request.stream, request.body, sent))
        )
        return Origin(self._name, line, self._spool.name, offset, length)
