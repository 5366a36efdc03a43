"""A batch as the kernels see it: one array of indices on the card, and the launches that read it."""

from dataclasses import dataclass
from itertools import accumulate
from math import e, log2

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from reprefix.engine.batching import Batch, Indices
from reprefix.engine.cuda.attention import attend, deposit, merge
from reprefix.engine.cuda.tiling import TILE_FIELDS, Tiling
from reprefix.engine.network import Shape

_NO_WINDOW, _NO_SLOT = 1 << 30, -1
_BLOCK_HEADS = 8
_FEW_ROWS = 32  # each of so few has many parts to merge; otherwise there are many rows of few parts


@dataclass(frozen=True, slots=True)
class Room:
    """The sizes that kernels are launched with. What a batch leaves over is padding: it touches no page."""

    rows: int
    sampled: int
    tiles: int
    parts: int

    @classmethod
    def of(cls, batch: Batch, tiling: Tiling) -> "Room":
        return cls(len(batch.tokens), len(batch.sampled), len(tiling.tiles), int(tiling.bounds[-1]))

    def holds(self, other: "Room") -> bool:
        return (
            self.rows >= other.rows
            and self.sampled >= other.sampled
            and self.tiles >= other.tiles
            and self.parts >= other.parts
        )

    @property
    def lengths(self) -> list[int]:
        return [self.rows, self.rows, self.rows, self.rows + 1, self.sampled, self.tiles * TILE_FIELDS]

    @property
    def starts(self) -> list[int]:
        """Even, since Triton compiles a kernel anew for a pointer that is not a multiple of 16."""
        return list(accumulate((length + length % 2 for length in self.lengths), initial=0))

    def pack(self, batch: Batch, tiling: Tiling) -> Indices:
        *starts, end = self.starts
        packed = np.zeros(end + batch.tables.size, np.int64)
        packed[starts[2] : starts[3]] = _NO_SLOT
        fields = batch.tokens, batch.positions, batch.slots, tiling.bounds, batch.sampled, tiling.tiles
        for start, field in zip(self.starts, (*fields, batch.tables), strict=True):
            packed[start : start + field.size] = field.ravel()
        return packed

    def unpack(self, packed: Tensor) -> list[Tensor]:
        *starts, end = self.starts
        fields = zip(starts, self.lengths, strict=True)
        return [*(packed[start : start + length] for start, length in fields), packed[end:]]


class TiledStep:
    def __init__(self, kv: Tensor, shape: Shape, room: Room, packed: Tensor) -> None:
        self._kv, self._shape, self._room = kv, shape, room
        fields = room.unpack(packed)
        self.tokens, self.positions, self._slots, self._bounds, self.sampled, self._tiles, self._tables = (
            fields
        )
        self._partials = kv.new_empty((room.parts, shape.heads, shape.head_size), dtype=torch.float32)
        self._masses = kv.new_empty((room.parts, shape.heads), dtype=torch.float32)
        padded_size = next_power_of_2(shape.head_size)
        self._sizes = {"heads": shape.heads, "size": shape.head_size, "padded_size": padded_size}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        qkv = torch.cat((query, key, value), dim=1).contiguous()
        self.deposit(layer, qkv)
        return self.read(layer, qkv, scale, window).view(query.shape)

    def deposit(
        self,
        layer: int,
        qkv: Tensor,
        norms: Tensor | None = None,
        epsilon: float = 0.0,
        angles: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        kv, shape = self._kv[:, layer], self._shape
        cos, sin = (part.contiguous() for part in angles) if angles else (None, None)
        deposit[self._room.rows, cdiv(shape.heads + 2 * shape.kv_heads, _BLOCK_HEADS)](
            *(qkv, norms, epsilon, cos, sin, self._slots, kv, kv.stride(0)),
            kv_heads=shape.kv_heads,
            block_heads=_BLOCK_HEADS,
            num_warps=2,
            **self._sizes,
        )

    def read(self, layer: int, qkv: Tensor, scale: float, window: int | None) -> Tensor:
        kv, shape, rows = self._kv[:, layer], self._shape, self._room.rows
        attend[shape.kv_heads, self._room.tiles](
            *(qkv, kv, kv.stride(0), self._tiles, self._tables, self.positions, self._bounds),
            *(self._partials, self._masses, scale * log2(e), window or _NO_WINDOW),
            kv_heads=shape.kv_heads,
            # Within the 99 KB of shared memory that the smaller cards have.
            num_stages=3 if shape.head_size <= 128 else 1,
            **self._sizes,
        )
        out = qkv.new_empty((rows, shape.heads * shape.head_size))
        block_heads, block_parts = (1, 32) if rows <= _FEW_ROWS else (_BLOCK_HEADS, 2)
        merge[rows, cdiv(shape.heads, block_heads)](
            *(self._partials, self._masses, self._bounds, out),
            block_heads=block_heads,
            block_parts=block_parts,
            **self._sizes,
        )
        return out
