"""What both vendors' rules are made of: prefixes, entries and bills."""

import hashlib
import json
from dataclasses import dataclass, field

SECONDS = {"5m": 300, "1h": 3600, "30m": 1800, "12h": 43200}
WRITE_PRICE = {"5m": 1.25, "1h": 2.0, "30m": 1.25, "12h": 2.5}
READ_PRICE = 0.1
MINIMUM_TOKENS = 1024


class RefusedError(Exception):
    """The provider would answer 400."""


@dataclass
class Prefix:
    """A prompt up to the end of one block."""

    name: bytes
    tokens: int
    position: int  # as the lookback counts
    ttl: str | None  # of the marker on this block


class Prompt(list):
    """The prefixes of one request, shortest first."""

    def __init__(self, *scope):
        self._characters = 0
        self._state = hashlib.sha256(json.dumps(scope).encode())

    def mix(self, *settings):
        self._state.update(json.dumps(settings).encode())

    def add(self, role, block, ttl=None, same_position=False):
        is_text = isinstance(block.get("text"), str)
        content = block["text"] if is_text else json.dumps(block, separators=(",", ":"))
        self._state.update(f"{role}:{len(content)}:{content}".encode(errors="surrogatepass"))
        self._characters += len(content)
        position = self[-1].position if self else 0
        self.append(Prefix(self._state.digest(), self._characters // 4, position + (not same_position), ttl))

    @property
    def tokens(self):
        return self[-1].tokens if self else 0


@dataclass
class Entry:
    ttl: str
    expires: float


@dataclass
class Bill:
    tokens: int
    read: int = 0
    written: dict[str, int] = field(default_factory=dict)
    entries: dict[bytes, Entry] = field(default_factory=dict)  # readable once the response begins

    @property
    def fresh(self):
        return self.tokens - self.read - sum(self.written.values())

    @property
    def cost(self):
        """In tokens at the plain input price."""
        return (
            self.fresh + READ_PRICE * self.read + sum(WRITE_PRICE[ttl] * n for ttl, n in self.written.items())
        )


def without(block, key):
    return {name: value for name, value in block.items() if name != key}


def live(entries, prefix, now):
    entry = entries.get(prefix.name)
    return entry if entry and entry.expires > now else None
