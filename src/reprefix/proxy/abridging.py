"""Spares a growing conversation from being parsed whole on every turn.

Of the messages in its middle, only their outline is remembered. When the same bytes come again they are left
out of the parsed request, their outline is put into its own, and they go upstream as they came.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from reprefix import formats
from reprefix.chat.request import Document, Request, json_path
from reprefix.placement.keys import HEAD_BYTES
from reprefix.providers import Chain, Rules
from reprefix.providers.outline import Links, Outline
from reprefix.providers.recent import Recent

MAX_CONVERSATIONS = 1_000
MAX_SEGMENTS = 5_000
_LEAST_MESSAGES = 8  # that are worth leaving out
_LONGEST_TURN = 64  # in messages
_FIELDS = {"anthropic": "messages", "chat": "messages", "responses": "input", "gemini": "contents"}
_OUTLINE_SETTINGS = ("model", "prompt_cache_options")
_decode_outer = msgspec.json.Decoder(
    dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None]
).decode


class _Middle(Struct, frozen=True):
    """Messages `start` to `end` of an earlier request, which were its segments `first` to `last`."""

    start: int
    end: int
    checksum: int  # of every message up to `end` and that one too, since a segment's successor counts
    outline: Outline
    first: int
    last: int
    messages: "array[int]"  # that each of those segments belongs to


class Abridged:
    """`request` is the client's without the middle. Positions and paths are those of the whole."""

    def __init__(
        self, request: Request, items: Sequence[Raw] = (), scope: int = 0, middle: _Middle | None = None
    ) -> None:
        self.request, self.items, self.scope, self.middle = request, items, scope, middle
        self._shown: list[int] = []  # the middle's segments that `request` holds after all
        self._first = _first_of(request, middle.start) if middle else len(request.segments)
        self._size = len(middle.messages) if middle else 0

    def widened(self, chain: Chain) -> Chain:
        """The chain of the whole, from that of `request`."""
        if self.middle is None:
            return chain
        own, old, at, size = chain.outline, self.middle.outline, self._first, self._size
        first, last = self.middle.first, self.middle.last

        def splice(around: Any, source: Any) -> Any:
            return around[:at] + source[first:last] + around[at:]

        ends = old.message_ends[bisect_left(old.message_ends, first) : bisect_left(old.message_ends, last)]
        outline = replace(
            own,
            segments=replace(
                own.segments,
                ids=splice(own.segments.ids, old.segments.ids),
                sizes=splice(own.segments.sizes, old.segments.sizes),
            ),
            blocks=old.blocks and own.blocks and _spliced_blocks(own, at, old, first, last),
            markable=splice(own.markable, old.markable),
            replies=splice(own.replies, old.replies),
            runs=splice(own.runs, old.runs),
            markers=tuple((end + size * (end >= at), seconds) for end, seconds in own.markers),
            message_ends=(
                *(end for end in own.message_ends if end < at),
                *(ends if at == first else (end + at - first for end in ends)),
                *(end + size for end in own.message_ends if end >= at),
            ),
        )
        return Chain(outline, chain.rules, chain.scope)

    def show(self, positions: Iterable[int]) -> None:
        """Bring back the middle's messages that hold these positions, so that they can be marked."""
        inside = [at - self._first for at in positions if 0 <= at - self._first < self._size]
        if not (inside and self.middle):
            return
        messages, start, field = self.middle.messages, self.middle.start, _FIELDS[self.request.format]
        wanted = sorted({messages[at] for at in inside})
        self._shown = [
            at
            for each in wanted
            for at in range(bisect_left(messages, each), bisect_left(messages, each + 1))
        ]
        kept = self.request.body[field]
        shown = [*kept[:start], *(msgspec.json.decode(self.items[each]) for each in wanted), *kept[start:]]
        self.request = formats.FORMATS[self.request.format].parse(self.request.body | {field: shown})

    def index(self, position: int) -> int:
        """Where a position that is shown stands among the segments of `request`."""
        past = position - self._first
        if past < 0:
            return position
        return self._first + bisect_left(self._shown, past) + max(0, past - self._size)

    def path(self, position: int) -> str:
        segment = self.request.segments[self.index(position)]
        if self.middle is None or segment.message is None:
            return segment.path
        return json_path(
            (segment.location[0], self._message_indexes()[segment.message], *segment.location[2:])
        )

    def whole(self, body: Document) -> Document:
        """An edited copy of the body of `request`, with the middle back in it, fit only to be encoded."""
        if self.middle is None:
            return body
        field, items = _FIELDS[self.request.format], list[Any](self.items)
        for index, message in zip(self._message_indexes(), body[field], strict=True):
            items[index] = message
        return body | {field: items}

    def _message_indexes(self) -> list[int]:
        assert self.middle
        shown = dict.fromkeys(self.middle.messages[at] for at in self._shown)
        return [*range(self.middle.start), *shown, *range(self.middle.end, len(self.items))]


class Abridger:
    def __init__(self) -> None:
        self._middles: Recent[_Middle] = Recent(MAX_CONVERSATIONS)

    def read(self, api: formats.Format, raw: bytes, path: str, tenant: str) -> Abridged:
        """Raises InvalidInputError."""
        field = _FIELDS.get(api.name, "")
        try:
            outer = _decode_outer(raw)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            outer = {}  # `decode` names the fault
        items = found if isinstance(found := outer.get(field), list) else []
        scope = hash((tenant, path, formats.encode([*map(outer.get, _OUTLINE_SETTINGS)])))
        if middle := self._find(items, scope):
            raw = formats.encode(outer | {field: items[: middle.start] + items[middle.end :]})
        return Abridged(api.parse(formats.decode(raw), path), items, scope, middle)

    def remember(self, abridged: Abridged, chain: Chain) -> None:
        """`chain` is that of the whole. Call it before `show`."""
        request, items, old = abridged.request, abridged.items, abridged.middle
        if len(items) < _LEAST_MESSAGES or len(chain) > MAX_SEGMENTS:
            return
        if (start := old.start if old else _opening(request, chain)) is None:
            return
        first, skipped = _first_of(request, start), old.end - start if old else 0
        later = [(segment.message or 0) + skipped for segment in request.segments[first:]]
        settled = _settled(request, first, chain.rules) - first
        end = (later[settled] if settled < len(later) else len(items) - 1) - 1
        if end - start < _LEAST_MESSAGES or (old and end < old.end):
            return
        messages = (old.messages if old else array("I")) + array("I", later[: bisect_left(later, end)])
        checksum = crc32(b"".join(items[old.end + 1 if old else 0 : end + 1]), old.checksum if old else 0)
        middle = _Middle(start, end, checksum, chain.outline, first, first + len(messages), messages)
        self._middles.store((_name(abridged.scope, items, end),), middle)

    def _find(self, items: list[Raw], scope: int) -> _Middle | None:
        for end in reversed(range(max(_LEAST_MESSAGES, len(items) - _LONGEST_TURN), len(items))):
            if middle := self._middles.get(_name(scope, items, end)):
                return middle if crc32(b"".join(items[: end + 1])) == middle.checksum else None
        return None


def _name(scope: int, items: Sequence[Raw], end: int) -> int:
    return hash((scope, end, bytes(items[end])))


def _spliced_blocks(own: Outline, at: int, old: Outline, first: int, last: int) -> Links:
    """The finer parts of `own`, with those of segments `first` to `last` of `old` put in at `at`."""
    assert own.blocks and old.blocks
    own_ends, old_ends = list(accumulate(own.blocks.sizes)), list(accumulate(old.blocks.sizes))
    at = bisect_right(own_ends, sum(own.segments.sizes[:at]))
    first, last = (bisect_right(old_ends, sum(old.segments.sizes[:end])) for end in (first, last))
    return replace(
        own.blocks,
        ids=own.blocks.ids[:at] + old.blocks.ids[first:last] + own.blocks.ids[at:],
        sizes=own.blocks.sizes[:at] + old.blocks.sizes[first:last] + own.blocks.sizes[at:],
    )


def _opening(request: Request, chain: Chain) -> int | None:
    """How many messages always stay: past the sections' starts and all that a cache key is made from."""
    keyed = (
        bisect_left(list(accumulate(chain.outline.segments.sizes)), HEAD_BYTES) if chain.outline.blocks else 0
    )
    words = (each for each in request.segments[keyed:] if each.role == "user" and each.kind == "text")
    return next(((each.message or 0) + 1 for each in words), None)


def _first_of(request: Request, message: int) -> int:
    """The first segment in or after a message."""
    return bisect_left(request.segments, message, key=lambda each: each.message or 0)


def _settled(request: Request, first: int, rules: Rules) -> int:
    """Where, from `first`, the run ends of segments that have no marker and no bearing on any other."""
    bearing = ("image", "document") if rules.keeps_thinking else ("image", "document", "thinking")
    marked = {marker.segment for marker in request.markers}
    later = enumerate(request.segments[first:], first)
    return next((at for at, each in later if at in marked or each.kind in bearing), len(request.segments))
