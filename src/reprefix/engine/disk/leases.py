"""Keeps a record of each lease beside its pages, and grants it again after a restart."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from reprefix.engine.cache import Namespace
from reprefix.engine.disk import entries
from reprefix.engine.disk.folder import LEASE, File
from reprefix.engine.disk.pages import StoredPages
from reprefix.engine.job import Lease
from reprefix.engine.leases import Grant, Leases
from reprefix.errors import DamagedEntryError, LeaseRefusedError

MAX_RECORD_BYTES = 64 << 20


class Record(msgspec.Struct, frozen=True):
    """The payload of a lease's entry, in MessagePack."""

    namespace: Namespace
    tokens: tuple[int, ...]
    ttl_s: float
    name: str | None
    expires_at: float


def decode_record(payload: bytes | memoryview) -> Record:
    try:
        record = msgspec.msgpack.decode(payload, type=Record)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedEntryError(f"not the record of a lease: {error}") from error
    if not record.tokens or max(map(abs, record.tokens)) >= 1 << 63:
        raise DamagedEntryError("not the record of a lease: it has no valid tokens")
    return record


class StoredLeases:
    def __init__(self, leases: Leases, pages: StoredPages, clock: Callable[[], float]) -> None:
        self._leases, self._pages, self._store, self._clock = leases, pages, pages.store, clock
        self._changed: dict[Grant, bool] = {}  # whether each is still live
        leases.on_change = self._changed.__setitem__

    def save_changes(self) -> None:
        for grant, is_live in self._changed.items():
            record = Record(grant.namespace, grant.tokens, grant.ttl_s, grant.name, grant.expires_at)
            name = self._name(record)
            # An endless lease comes from the operator's options, and must not outlast them.
            if is_live and math.isfinite(grant.expires_at):
                self._store.leased[name] = [name, *self._pages.save(grant.namespace, grant.tokens)]
                payload = memoryview(msgspec.msgpack.encode(record))
                self._pages.writer.run(partial(self._store.write, name, payload))
            elif self._store.leased.pop(name, None):
                self._pages.writer.run(partial(self._store.remove, name))
        self._changed.clear()

    def restore(self) -> None:
        """A lease that no longer fits, or has lost a page, is not granted. Its pages may be recalled."""
        files = [file for file in self._store.files() if file.name.endswith(LEASE)]
        records = [record for file in files if (record := self._read(file))]
        # Named ones are promised, so they go first. After a long one, those within it need no reading.
        for record in sorted(records, key=lambda record: (record.name is None, -len(record.tokens))):
            if self._pages.names.knows(record.namespace):
                with suppress(LeaseRefusedError):
                    self._grant(record)
        self._changed.clear()

    def _read(self, file: File) -> Record | None:
        payload = memoryview(bytearray(min(max(file.size - entries.HEADER_BYTES, 0), MAX_RECORD_BYTES)))
        with suppress(DamagedEntryError):
            is_whole = self._store.read_into(file.name, payload)
            if is_whole and (record := decode_record(payload)).expires_at > self._clock():
                return record
        self._store.remove(file.name)
        return None

    def _grant(self, record: Record) -> None:
        cache, namespace, tokens = self._pages.cache, record.namespace, record.tokens
        if not (holding := cache.open(namespace, (*tokens, 0))):  # a prompt's last token is never reused
            return
        self._pages.load(holding, tokens)
        cache.close(holding, tokens)
        lease, left_s = Lease(len(tokens), record.ttl_s, record.name), record.expires_at - self._clock()
        if holding.computed == len(tokens) and self._leases.grant(namespace, tokens, lease, left_s):
            name = self._name(record)
            self._store.leased[name] = [name, *self._pages.names.pages(namespace, tokens)]

    def _name(self, record: Record) -> str:
        return self._pages.names.lease(record.namespace, record.tokens, record.ttl_s, record.name)
