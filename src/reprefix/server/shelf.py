"""A mapping kept in a folder, which several processes may share.

Each value is a file: the line `reprefix-named 1 <SHA-256 of the key and value, in hex>`, then the value.
Files are private and appear whole. One that is damaged is removed; one of a later version is left alone.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path

from reprefix.errors import InvalidInputError, OverloadedError
from reprefix.prefix import digest

_LATER_VERSION = re.compile(rb"reprefix-named (?!1 )\d+ ")
_KEY = re.compile(r"[a-z0-9][a-z0-9.]{0,127}")
_ABANDONED_S = 3600


class Shelf(MutableMapping[str, bytes]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(f"cannot keep a cache in {folder.parent}: {error.strerror}") from error
        for draft in folder.glob(".draft*"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_S:
                    draft.unlink()

    def __getitem__(self, key: str) -> bytes:
        try:
            header, _, value = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            raise KeyError(key) from None
        if header == _header(key, value):
            return value
        if not _LATER_VERSION.match(header):
            del self[key]
        raise KeyError(key)

    def __setitem__(self, key: str, value: bytes) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)  # it may have been cleared under us
            handle, draft = tempfile.mkstemp(prefix=".draft", dir=self._folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_header(key, value) + b"\n" + value)
                Path(draft).replace(self._path(key))
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            raise OverloadedError(f"the server cannot write to its cache folder: {error.strerror}") from error

    def __delitem__(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def __iter__(self) -> Iterator[str]:
        return (path.name for path in self._folder.glob("*") if _KEY.fullmatch(path.name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _path(self, key: str) -> Path:
        if not _KEY.fullmatch(key):
            raise KeyError(key)
        return self._folder / key


def _header(key: str, value: bytes) -> bytes:
    return b"reprefix-named 1 " + digest(key=key, value=value).hex().encode()
