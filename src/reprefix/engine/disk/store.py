"""One model's entries in a cache folder, within a quota that covers every model and process there.

Invariants:
- Writers take turns under the lock on the ledger, so a draft that is found under the lock is an orphan.
- The ledger is never less than what is stored. It grows before each write, and a trim sets it right.
- An entry appears whole, by a rename. Readers take no lock.
"""

import errno
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from reprefix.engine.disk import entries, folder
from reprefix.errors import DamagedEntryError, InvalidInputError

logger = logging.getLogger(__name__)
DEFAULT_QUOTA = 16 << 30
_TRIMMED_SHARE = 0.9  # a trim lists the whole folder, so it makes room for many writes
_LOCK_WAIT_S, _LOCK_POLL_S = 2.0, 0.002
_LEDGER_DIGITS = 20


class Store:
    """A write that fails is logged and lost, since all of this can be computed again."""

    def __init__(self, root: Path, model: str, about: str, quota: int | None) -> None:
        self.leased: dict[str, list[str]] = {}  # each lease's entries, which a trim takes last
        self._root, self._kv, self._about = root, root / folder.KV, about
        self._folder = self._kv / model
        self._is_failing = False
        try:
            self._make_folders()
            self._kv.chmod(0o700)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InvalidInputError(f"cannot keep a cache in {root}: {error.strerror}") from error
        self.quota = self._default_quota() if quota is None else quota

    def files(self) -> list[folder.File]:
        return folder.entries(self._folder)

    def has(self, name: str) -> bool:
        return os.access(f"{self._folder}/{name}", os.F_OK)

    def touch(self, uses: Mapping[str, int]) -> None:
        """Record when entries were last used, in nanoseconds."""
        for name, used_ns in uses.items():
            with suppress(OSError):
                os.utime(f"{self._folder}/{name}", ns=(used_ns, used_ns))

    def read_into(self, name: str, payload: memoryview) -> bool:
        """False if the entry is gone or damaged. `payload` may then hold rubbish."""
        try:
            entries.read_into(self._folder / name, payload)
        except FileNotFoundError:
            return False
        except DamagedEntryError as error:
            logger.warning("%s, so it is removed", error)
            self.remove(name)
            return False
        return True

    def write(self, name: str, payload: memoryview) -> None:
        if (size := entries.size_of(payload)) > self.quota:
            return
        with self._warning_once(), self._locked() as ledger:
            text = os.pread(ledger, _LEDGER_DIGITS, 0)
            if not text.isdigit() or (used := int(text)) + size > self.quota:
                used = self._trim(int(self.quota * _TRIMMED_SHARE) - size)
            _record(ledger, used + size)
            draft = self._kv / folder.DRAFT
            draft.unlink(missing_ok=True)
            try:
                entries.write(draft, name, payload)
                draft.replace(self._folder / name)
            except OSError:
                draft.unlink(missing_ok=True)
                raise

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def recount(self) -> None:
        """Count what is really there, whoever left it, and bring it within the quota."""
        with self._warning_once(), self._locked() as ledger:
            _record(ledger, self._trim(self.quota))

    def _trim(self, limit: int) -> int:
        """Remove the least recently used entries of any model. Returns the bytes that are left."""
        (self._kv / folder.DRAFT).unlink(missing_ok=True)
        files = self._all_files()
        used = sum(file.size for file in (*files, *folder.records(self._root)))
        leased = {name for names in self.leased.copy().values() for name in names}
        for file in sorted(files, key=lambda file: (file.name in leased, file.used_ns)):
            if used <= limit:
                break
            file.remove()
            used -= file.size
        for model in set(folder.models(self._root)) - {self._folder}:
            folder.remove_if_empty(model)
        return used

    def _all_files(self) -> list[folder.File]:
        return [file for model in folder.models(self._root) for file in folder.entries(model)]

    def _default_quota(self) -> int:
        free = shutil.disk_usage(self._root).free if self._root.exists() else 0
        return min(DEFAULT_QUOTA, (free + sum(file.size for file in self._all_files())) // 2)

    def _make_folders(self) -> None:
        for path in (self._root, self._kv, self._folder):
            path.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(OSError):  # only `reprefix cache` reads it
            (about := self._folder / folder.ABOUT).touch(0o600)
            about.write_text(self._about, "utf-8", "replace")

    @contextmanager
    def _locked(self) -> Iterator[int]:
        if not self.has(folder.ABOUT):  # cleared under us
            self._make_folders()
        ledger = os.open(self._kv / folder.LEDGER, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _lock(ledger, _LOCK_POLL_S if self._is_failing else _LOCK_WAIT_S)
            yield ledger
        finally:
            os.close(ledger)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                logger.warning("cannot write to the cache in %s: %s", self._root, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False


def _record(ledger: int, used: int) -> None:
    os.pwrite(ledger, b"%0*d" % (_LEDGER_DIGITS, used), 0)


def _lock(handle: int, wait_s: float) -> None:
    """Waiting is bounded, since the holder may be a stopped process."""
    deadline = time.monotonic() + wait_s
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "another process holds its lock")
        time.sleep(_LOCK_POLL_S)
