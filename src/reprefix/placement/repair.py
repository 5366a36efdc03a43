"""Undoes the accidents that break a prefix, at the price of changing what the model reads a little.

It remembers digests and orders, never text.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby, pairwise
from typing import Any

import msgspec

from reprefix import formats
from reprefix.chat.request import Document, Request, Segment
from reprefix.formats.documents import dig, without
from reprefix.providers import Rules
from reprefix.providers.recent import Recent

_LEAST_HEAD_CHARACTERS = 1_000  # that a cut must add to the stable head
_SENTENCE_END = re.compile(r"\n+|[.!?] +|[。！？]")
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_sorted_json = msgspec.json.Encoder(order="sorted").encode

_Orders = tuple[tuple[int, ...], ...]
"""For each object in a value, by a walk in sorted order: the sorted ranks of its keys as they stood."""


class Repairer:
    def __init__(self) -> None:
        self._tool_orders: Recent[list[int]] = Recent(2_000)
        self._key_orders: Recent[tuple[int, _Orders]] = Recent(20_000)
        self._heads: Recent[bool] = Recent(120_000)  # each start of a text seen, and whether we cut there
        self._cuts: Recent[tuple[int, ...]] = Recent(
            20_000
        )  # of each whole text, so that it is cut alike again

    def repair(self, request: Request, rules: Rules, scope: Hashable) -> tuple[Request, list[str]]:
        """The repaired request, and the names of the repairs made."""
        if _may_think(request, rules):
            return request, []
        repairs: dict[str, Callable[[Request, Hashable], Document]] = {
            "tool_order": self._order_tools,
            "key_order": self._order_keys,
        }
        if request.format in rules.marker_formats and request.format != "converse":
            repairs["split"] = self._split
        made = []
        for name, repair in repairs.items():
            if (body := repair(request, scope)) is not request.body:
                parsed = formats.FORMATS[request.format].parse(body)
                request = msgspec.structs.replace(parsed, model=request.model, stream=request.stream)
                made.append(name)
        return request, made

    def _order_tools(self, request: Request, scope: Hashable) -> Document:
        body = request.body
        tools = (segment for segment in request.segments if segment.section == "tools")
        for _, group in groupby(tools, key=lambda tool: tool.location[:-1]):
            listed = list(group)
            ids = [hash(_sorted_json(tool.value)) for tool in listed]
            key = hash((scope, *sorted(ids)))
            first = self._tool_orders.get(key) or ids
            self._tool_orders.store((key,), first)
            by_id = dict(zip(ids, listed, strict=True))
            if first != ids and len(by_id) == len(ids):
                for slot, id in zip(listed, first, strict=True):
                    body = formats.put(body, slot.location, formats.get(request.body, by_id[id].location))
        return body

    def _order_keys(self, request: Request, scope: Hashable) -> Document:
        body = request.body
        for segment in request.segments:
            if segment.kind in ("tool", "tool_call", "tool_result") and isinstance(segment.value, dict):
                key = hash((scope, _sorted_json(segment.value)))
                spelling = hash(formats.encode(segment.value))
                first = self._key_orders.get(key) or (spelling, tuple(_orders(segment.value)))
                self._key_orders.store((key,), first)
                if first[0] == spelling:
                    continue
                written = formats.get(body, segment.location)
                if without(written, *_MARKERS) == segment.value:  # else it holds markers further in
                    markers = {name: written[name] for name in _MARKERS if name in written}
                    body = formats.put(
                        body, segment.location, _reordered(segment.value, iter(first[1])) | markers
                    )
        return body

    def _split(self, request: Request, scope: Hashable) -> Document:
        body = request.body
        for segment in reversed(request.segments):  # a split moves the blocks after it
            text = segment.text if segment.kind == "text" and segment.markable else None
            if text and len(text) > _LEAST_HEAD_CHARACTERS and segment.role != "assistant":
                root = hash((scope, request.model, segment.role))
                cuts = self._cuts.get(key := hash((root, text)))
                cuts = self._find_cuts(root, text) if cuts is None else cuts
                self._cuts.store((key,), cuts)
                if cuts:
                    body = _cut(
                        request, body, segment, [text[a:b] for a, b in pairwise((0, *cuts, len(text)))]
                    )
        return body

    def _find_cuts(self, name: int, text: str) -> tuple[int, ...]:
        """Cut where we cut before, and where the text leaves every earlier one, if that gains enough."""
        last = len(text.rstrip())
        ends = [found.end() for found in _SENTENCE_END.finditer(text) if found.end() < last]
        names = {end: (name := hash((name, text[start:end]))) for start, end in pairwise((0, *ends))}
        known = {
            end: was_cut for end, name in names.items() if (was_cut := self._heads.get(name)) is not None
        }
        cuts = [end for end, was_cut in known.items() if was_cut]
        start, end = max(cuts, default=0), max(known, default=0)
        if len(text[start:end].strip()) >= _LEAST_HEAD_CHARACTERS:
            cuts.append(end)
        self._heads.store(names.values(), False)
        self._heads.store([names[end] for end in cuts], True)
        # The API refuses a block that is only white space.
        return tuple(end for start, end in pairwise((0, *cuts)) if text[start:end].strip())


def _may_think(request: Request, rules: Rules) -> bool:
    """Claude's thinking is bound to the prompt that produced it, and a restart would change our repairs.

    The first turn has no thinking block yet, so the settings and the model decide too.
    """
    if rules.matching != "breakpoints":
        return False
    thinking = request.settings.get("thinking") or dig(
        request.body, "additionalModelRequestFields", "thinking"
    )
    allowed = dig(thinking, "type") != "disabled" if thinking else rules.binds_thinking
    return allowed or any(segment.kind == "thinking" for segment in request.segments)


def _cut(request: Request, body: Document, segment: Segment, texts: list[str]) -> Any:
    """The block's own fields, such as the client's marker, stay on its last part."""
    at, kind = segment.location, "input_text" if request.format == "responses" else "text"
    blocks = [{"type": kind, "text": text} for text in texts]
    if isinstance(segment.value, str):
        return formats.put(body, at, [{"role": "user", "content": blocks}] if at == ("input",) else blocks)
    siblings, index = formats.get(body, at[:-1]), int(at[-1])
    blocks[-1] = siblings[index] | {"text": texts[-1]}
    return formats.put(body, at[:-1], [*siblings[:index], *blocks, *siblings[index + 1 :]])


def _orders(value: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(value, dict):
        ranks = {key: rank for rank, key in enumerate(sorted(value))}
        yield tuple(map(ranks.__getitem__, value))
        value = [value[key] for key in ranks]
    for item in value if isinstance(value, list) else ():
        yield from _orders(item)


def _reordered(value: Any, orders: Iterator[tuple[int, ...]]) -> Any:
    if isinstance(value, dict):
        order = next(orders)
        items = [(key, _reordered(value[key], orders)) for key in sorted(value)]
        return dict(items[rank] for rank in order)
    return [_reordered(item, orders) for item in value] if isinstance(value, list) else value
