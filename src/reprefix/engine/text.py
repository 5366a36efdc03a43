"""Turns generated tokens into text that is safe to stream."""

import codecs
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from tokenizers import Tokenizer

# Special tokens are silent, but for those that a reply's parser needs to see.
_MEANINGFUL = re.compile("tool|think|python_tag|args|call_id", re.IGNORECASE)
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others in turn from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Pieces:
    """Each token's bytes."""

    def __init__(self, folder: Path, end_tokens: Collection[int]) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        added = self._tokenizer.get_added_tokens_decoder().items()
        special = (
            number for number, token in added if token.special and not _MEANINGFUL.search(token.content)
        )
        self.silent = frozenset((*special, *end_tokens))
        self._known: dict[int, bytes] = {}

    def __getitem__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> bytes:
        # Decoders drop the space that opens a text, so read the token where it follows another.
        once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        name = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" not in once:
            return str(twice[len(once) :]).encode()
        if match := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(match[1])
        return bytes(_BYTE_OF[char] for char in name) if set(name) <= _BYTE_OF.keys() else str(once).encode()


class TextStream:
    """Holds back half characters, and whatever may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, piece: bytes, *, final: bool) -> str:
        text = self._held + self._decoder.decode(piece, final)
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.stopped_by = min(found)
            return text[:at]
        cut = len(text) if final else self._undecided(text)
        self._held = text[cut:]
        return text[:cut]

    def _undecided(self, text: str) -> int:
        starts = (at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:]))
        return next(starts, len(text))
