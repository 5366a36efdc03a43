"""Runs the vision encoder on the tiles that a step has reached, and on no others.

Invariant: a request holds the pixels of at most one image, and none once it has begun its reply.
"""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reprefix.engine.backend import Backend
from reprefix.engine.batching import Span
from reprefix.engine.cache import Namespace
from reprefix.engine.pictures import Picture
from reprefix.engine.scheduler import Request
from reprefix.engine.tiles import Tile, Tiler

KEPT_BYTES = 256 << 20
_DECODERS = 2
_PATIENCE_S = 0.001  # keeps a step that has nothing else to do from spinning


class Vision:
    """Encoded tiles are kept for a while, since the same image may come again after other text."""

    def __init__(self, tiler: Tiler, backend: Backend) -> None:
        self.tiler = tiler
        self.tiles_encoded = 0
        self._backend = backend
        self._decoders = ThreadPoolExecutor(_DECODERS, "images")
        self._pixels: dict[Request, tuple[Picture, Future[Any]]] = {}
        self._kept: OrderedDict[tuple[Namespace, tuple[int, ...]], Tensor] = OrderedDict()

    def fill(self, request: Request, span: Span, tiles: Sequence[Tile]) -> Span:
        """The span with its tiles' features, cut short before a tile that this step cannot have."""
        reached = [tile for tile in tiles if tile.start < span.end and span.start < tile.end]
        if not reached:
            if span.sampled:
                self.forget(request)
            return span
        found = {tile.start: self._kept.pop(_key(request, tile), None) for tile in reached}
        if missing := [tile for tile in reached if found[tile.start] is None]:
            due = [tile for tile in missing if tile.picture is missing[0].picture]
            found |= self._encode(request, due[: self._backend.step_tiles])
        end, parts = span.end, []
        for tile in reached:
            if (features := found[tile.start]) is None:
                end = min(end, max(tile.start, span.start))
                continue
            self._keep(request, tile, features)
            if tile.start < end and span.start < end:
                parts.append(features[max(span.start - tile.start, 0) : end - tile.start])
        return replace(
            span,
            tokens=span.tokens[: end - span.start],
            sampled=span.sampled and end == span.end,
            features=torch.cat(parts) if parts else None,
        )

    def forget(self, request: Request) -> None:
        if held := self._pixels.pop(request, None):
            held[1].cancel()

    def _encode(self, request: Request, tiles: Sequence[Tile]) -> dict[int, Tensor]:
        """By each tile's start. Nothing while its image is being decoded, so other requests go on."""
        picture = tiles[0].picture
        if request not in self._pixels or self._pixels[request][0] is not picture:
            self.forget(request)
            self._pixels[request] = picture, self._decoders.submit(self.tiler.cut, picture)
        decoding = self._pixels[request][1]
        if not wait([decoding], _PATIENCE_S).done:
            return {}
        pixels = torch.stack([torch.from_numpy(decoding.result()[tile.index]) for tile in tiles])
        features = self._backend.see(pixels, request.namespace.adapter)
        self.tiles_encoded += len(tiles)
        return {tile.start: rows.to("cpu", copy=True) for tile, rows in zip(tiles, features, strict=True)}

    def _keep(self, request: Request, tile: Tile, features: Tensor) -> None:
        self._kept[_key(request, tile)] = features
        while len(self._kept) > 1 and len(self._kept) * features.nbytes > KEPT_BYTES:
            self._kept.popitem(last=False)


def _key(request: Request, tile: Tile) -> tuple[Namespace, tuple[int, ...]]:
    return request.namespace, tuple(request.tokens[tile.start : tile.end])
