"""Reads a copy of a reply as it passes, for its usage and for the log."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from reprefix.chat.usage import Receipt
from reprefix.formats import Meter

MAX_KEPT_BYTES = 32 * 2**20
_READABLE = ("gzip", "deflate", "identity")


def readable_codings(accepted: str) -> str:
    """An Accept-Encoding header without the codings that would hide the usage from us."""
    codings = [each for each in accepted.split(",") if each.partition(";")[0].strip().lower() in _READABLE]
    return ",".join(codings).strip() or "identity"


class Reading:
    """It never raises: a reply that it cannot follow counts as not reported."""

    def __init__(self, headers: Mapping[str, str], keep: bool) -> None:
        coding = headers.get("content-encoding", "identity").lower()
        self._meter = Meter()
        self._is_stream = "event-stream" in headers.get("content-type", "")
        self._is_lost = coding not in _READABLE
        self._inflater = None if coding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._kept = bytearray() if keep else None

    def feed(self, chunk: bytes) -> None:
        if self._is_lost:
            return
        try:
            if self._inflater:
                chunk = self._inflater.decompress(chunk, MAX_KEPT_BYTES)
                self._is_lost = bool(self._inflater.unconsumed_tail)
            self._meter.feed(chunk)
        except Exception:
            self._is_lost = True
        if self._kept is not None:
            self._kept += chunk[: MAX_KEPT_BYTES - len(self._kept)]

    @property
    def receipt(self) -> Receipt:
        return self._meter.receipt

    @property
    def text(self) -> str:
        return (self._kept or b"").decode(errors="replace")

    @property
    def sse(self) -> str | None:
        return self.text if self._is_stream else None

    @property
    def document(self) -> Any:
        with suppress(ValueError, RecursionError):
            return None if self._is_stream else msgspec.json.decode(self._kept or b"")
        return None
