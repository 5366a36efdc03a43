"""What a cache folder holds. This needs nothing of the engine, so that `reprefix cache` starts at once.

    kv/<model>/<name>.page    one page of KV; its time of modification is its last use
    kv/<model>/<name>.lease
    kv/<model>/about          a line for people, which says what model this is
    kv/used, kv/draft         the writers' lock and count of bytes, and the file that is being written
    named/                    the server's records of named caches

Files of any other name are not ours, and are neither counted nor removed.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

KV, NAMED, ABOUT, LEDGER, DRAFT = "kv", "named", "about", "used", "draft"
PAGE, LEASE = ".page", ".lease"
_MODEL, _ENTRY = re.compile(r"[0-9a-f]{16}"), re.compile(r"[0-9a-f]{64}\.(page|lease)")
_RECORD_START = b"reprefix-named "


@dataclass(frozen=True, slots=True)
class File:
    folder: Path
    name: str
    size: int
    used_ns: int

    def remove(self) -> None:
        (self.folder / self.name).unlink(missing_ok=True)


def models(root: Path) -> list[Path]:
    return [Path(child.path) for child in _children(root / KV) if _MODEL.fullmatch(child.name)]


def about(model: Path) -> str:
    try:
        return (model / ABOUT).read_text("utf-8", "replace")
    except OSError:
        return ""


def entries(model: Path) -> list[File]:
    return [file for file in _files(model) if _ENTRY.fullmatch(file.name)]


def records(root: Path) -> list[File]:
    return [file for file in _files(root / NAMED) if _is_record(file)]


def remove_if_empty(model: Path) -> None:
    with suppress(OSError):
        if all(child.name == ABOUT for child in model.iterdir()):
            (model / ABOUT).unlink(missing_ok=True)
            model.rmdir()


def _is_record(file: File) -> bool:
    with suppress(OSError), (file.folder / file.name).open("rb") as stream:
        return stream.read(len(_RECORD_START)) == _RECORD_START
    return False


def _files(folder: Path) -> Iterator[File]:
    for child in _children(folder):
        with suppress(FileNotFoundError):  # a running server removed it
            if child.is_file():
                status = child.stat()
                yield File(folder, child.name, status.st_size, status.st_mtime_ns)


def _children(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
