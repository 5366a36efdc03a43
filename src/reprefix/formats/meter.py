"""Reads the receipt of a reply as its bytes pass by."""

from typing import Any

import msgspec

from reprefix.chat.request import Document
from reprefix.chat.usage import Receipt
from reprefix.formats.receipts import read_receipt

MAX_HELD_BYTES = 32 << 20
"""The longest event or plain reply that is read. A longer one counts as not reported."""

_WORDS = (b'"usage', b'"error"', b'"timings"')
_FIELDS = (
    *("id", "responseId", "model", "modelVersion", "service_tier", "error", "expireTime"),
    *("usageMetadata", "timings", "diagnostics", "prompt_cache_diagnostics"),
)


class Meter:
    """Takes a server-sent event stream or a plain JSON reply in chunks of any size, and never raises.

    Of a stream it holds one unfinished line, and decodes only the events that mention usage or an error.
    """

    def __init__(self) -> None:
        self._held = bytearray()
        self._plain: bool | None = None  # unknown until the first byte that is not white space
        self._reply: Document = {}

    def feed(self, chunk: bytes) -> None:
        if self._plain is None and (start := chunk.lstrip()[:1]):
            self._plain = start in b"{["
        end = 0 if self._plain else chunk.rfind(b"\n") + 1
        if end:
            self._read_lines(b"".join((self._held, chunk[:end])))
            self._held.clear()
        self._held += chunk[end:]
        if len(self._held) > MAX_HELD_BYTES:
            self._held.clear()  # what follows is no JSON, and is passed over

    @property
    def receipt(self) -> Receipt:
        """What the reply has said so far."""
        if self._plain:
            self._read_json(self._held)
        else:
            self._read_lines(bytes(self._held))
        return read_receipt(self._reply)

    def absorb(self, event: Any) -> None:
        """Take a decoded event, or a list of them. Counts are cumulative: later ones replace earlier ones."""
        for each in event if isinstance(event, list) else [event]:
            if isinstance(each, dict):
                self._merge(each)

    def _read_lines(self, lines: bytes) -> None:
        spans = set()
        for word in _WORDS:
            found = lines.find(word)
            while found >= 0:
                end = lines.find(b"\n", found)
                end = len(lines) if end < 0 else end
                spans.add((lines.rfind(b"\n", 0, found) + 1, end))
                found = lines.find(word, end)
        for start, end in sorted(spans):
            self._read_json(lines[start:end].removeprefix(b"data:"))

    def _read_json(self, raw: bytes | bytearray) -> None:
        try:
            self.absorb(msgspec.json.decode(raw))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return

    def _merge(self, event: Document) -> None:
        if event.get("type") == "error" and "error" not in event:  # the Responses API's is flat
            event = {"error": event}
        for envelope in ("message", "response", "metadata"):
            if isinstance(inner := event.get(envelope), dict) and "usage" in inner:
                event = inner
        self._reply.update((name, event[name]) for name in _FIELDS if event.get(name) is not None)
        if isinstance(usage := event.get("usage"), dict):
            # Anthropic's last event may leave out the input counts and the lifetimes that its first gave.
            given = {name: value for name, value in usage.items() if value is not None}
            earlier = self._reply.get("usage", {})
            self._reply["usage"] = earlier | given if len(earlier) < 100 else given
