"""All that diagnosis keeps of a request. It reads the text again only to explain a miss."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from zlib import crc32

from msgspec import Struct

from reprefix.chat.request import Request
from reprefix.chat.usage import Usage
from reprefix.providers.cache import READABLE_AFTER_S
from reprefix.providers.outline import Outline

SKETCHED_BYTES = 400  # a shorter segment is compared by its id alone
_SAMPLES, _END_BYTES, _PHRASE_BYTES = 6, 160, 20
_SPACING = b" \t\r\n\\nrt"  # with the letters of its JSON escapes
_STOPS = bytes.maketrans(b"};?\n\x82", b".....")  # 0x82 ends the ideographic full stop


class Observation(Struct, frozen=True, kw_only=True, gc=False):
    outline: Outline
    sketches: tuple[tuple[int, Sequence[int]], ...]  # (segment, fingerprints), for finding similar text
    model: str
    tenant: str = ""
    host: str = ""
    start: float | None = None
    ttft_s: float | None = None
    usage: Usage | None = None  # as logged
    markers_kept: bool = True  # False where the log may have dropped the markers
    text_kept: bool = True  # False where it cut long strings

    @property
    def first_token_s(self) -> float:
        return READABLE_AFTER_S if self.ttft_s is None else self.ttft_s


def sketches(request: Request, outline: Outline) -> tuple[tuple[int, Sequence[int]], ...]:
    """Sketch the long segments that an application assembles: those before any reply, and after the last."""
    sizes, replies = outline.segments.sizes, outline.replies
    first, last = replies.find(1), replies.rfind(1)
    assembled: Sequence[int] = range(outline.segments.starts[1], len(sizes) if first < 0 else first)
    if last >= 0:
        assembled = [*assembled, *(i for i in range(last + 1, len(sizes)) if not outline.runs[i])]
    return tuple(
        (index, _fingerprints(request.segments[index].identity))
        for index in assembled
        if sizes[index] >= SKETCHED_BYTES and request.segments[index].kind != "image"
    )


@lru_cache(maxsize=32)
def _fingerprints(text: bytes) -> Sequence[int]:
    """Its two ends without their spacing, then the phrases of least checksum. Similar texts share some."""
    head, tail = (end.translate(None, _SPACING) for end in (text[:SKETCHED_BYTES], text[-SKETCHED_BYTES:]))
    phrases = text.split(b".")
    if len(phrases) < 2 * _SAMPLES:
        phrases = text.translate(_STOPS).split(b".")
    least = sorted({crc32(phrase) for phrase in phrases if len(phrase) >= _PHRASE_BYTES})[:_SAMPLES]
    return array("I", (crc32(head[:_END_BYTES]), crc32(tail[-_END_BYTES:]), *least))
