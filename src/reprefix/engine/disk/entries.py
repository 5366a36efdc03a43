"""The format of an entry's file, and how its bytes move.

A file is a header of 4,096 bytes, then the payload. The header is the line `reprefix-kv 1 <checksum>`, padded
with zeros. The checksum is XXH3-128 of the file's name and the payload, in hex.
"""

import errno
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from reprefix.errors import DamagedEntryError

VERSION = 1
HEADER_BYTES = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_Move = Callable[[int, Sequence[mmap.mmap | memoryview]], int]


def write(path: Path, name: str, payload: memoryview) -> None:
    """Write the entry `name` to a new file. There is no fsync: the checksum finds what a power cut tore."""
    with mmap.mmap(-1, HEADER_BYTES) as header:
        header.write(_header(name, payload))
        if _transfer(os.writev, path, os.O_WRONLY | os.O_CREAT, header, payload) < size_of(payload):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read_into(path: Path, payload: memoryview) -> None:
    """Fill `payload` from the file. After a DamagedEntryError it holds rubbish."""
    with mmap.mmap(-1, HEADER_BYTES) as header:
        try:
            count = _transfer(os.readv, path, os.O_RDONLY, header, payload)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise DamagedEntryError(f"{path} cannot be read: {error.strerror}") from error
        if count < size_of(payload) or header[:] != _header(path.name, payload):
            raise DamagedEntryError(f"{path} is damaged")


def size_of(payload: memoryview) -> int:
    return HEADER_BYTES + payload.nbytes


def _header(name: str, payload: memoryview) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(payload)
    return f"reprefix-kv {VERSION} {checksum.hexdigest()}\n".encode().ljust(HEADER_BYTES, b"\0")


def _transfer(move: _Move, path: Path, flags: int, header: mmap.mmap, payload: memoryview) -> int:
    """Direct I/O spares the processor a copy, and memory a second cache. It needs aligned buffers."""

    def attempt(direct: int) -> int:
        handle = os.open(path, flags | direct, 0o600)
        try:
            return move(handle, (header, payload))
        finally:
            os.close(handle)

    if payload.nbytes % HEADER_BYTES == np.frombuffer(payload, np.uint8).ctypes.data % HEADER_BYTES == 0:
        try:
            return attempt(_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which is how a file system declines
                raise
    return attempt(0)
