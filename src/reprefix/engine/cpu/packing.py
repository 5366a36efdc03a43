"""Weights rearranged for the tile kernel, in memory that huge pages can back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reprefix.engine.anatomy import Affine
from reprefix.engine.backend import ALIGNMENT
from reprefix.engine.cpu.linear import ADD, GATE, SET, multiply, normalize
from reprefix.engine.cpu.simd import LANES, OPERAND, Array
from reprefix.engine.cpu.tile import WIDTH
from reprefix.engine.lowrank import LowRank, Routing

_BLOCK_BYTES = 256 << 20
NO_NORM = np.empty(0, np.float32)
_NO_FLOATS, _NO_OPERANDS = np.empty((0, 0), np.float32), np.empty((0, 0), OPERAND)


def aligned(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """An uninitialized array that starts on a page of memory. NumPy asks for huge pages for large ones."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def floats(tensor: Tensor) -> Array:
    return tensor.to(torch.float32, copy=True).contiguous().numpy()


@dataclass(frozen=True, slots=True)
class Packed:
    panels: Array
    bias: Array
    updates: "PackedUpdates | None" = None

    def apply(self, x: Array, ending: int, out: Array) -> None:
        updates = self.updates if self.updates and self.updates.routing.runs(len(x)) else None
        if ending != GATE:
            multiply(x, self.panels, self.bias, ending, out, _NO_OPERANDS)
            if updates:
                updates.add(x, out)
        elif updates:
            added = np.zeros((len(x), len(self.bias)), np.float32)
            updates.add(x, added)
            multiply(x, self.panels, self.bias, ending, added, out)
        else:
            multiply(x, self.panels, self.bias, ending, _NO_FLOATS, out)


@dataclass(frozen=True, slots=True)
class PackedUpdates:
    """`lowrank.Updates` through the tile kernel, whose results do not depend on the rest of the batch."""

    routing: Routing
    factors: Mapping[str, tuple[Packed, Packed]]

    def add(self, x: Array, out: Array) -> None:
        for adapter, rows in self.routing.runs(len(x)):
            if adapter in self.factors:
                (down, up), own = self.factors[adapter], x[rows]
                sums = np.empty((len(own), len(down.bias)), np.float32)
                operands = np.empty(sums.shape, OPERAND)
                down.apply(own, SET, sums)
                normalize(sums, NO_NORM, 0.0, operands)
                up.apply(operands, ADD, out[rows])


class Packer:
    """Lays matrices end to end in the order given, so that a step reads one stream."""

    def __init__(self) -> None:
        self._rest = aligned((0,), np.int32)

    @cached_property
    def _aside(self) -> "Packer":
        """For adapters, which would otherwise break up the stream for steps that use none."""
        return Packer()

    def pack(self, affine: Affine, *, gated: bool = False) -> Packed:
        """Outputs are padded to whole panels. With `gated`, each panel has gates and then their values."""
        weight = affine.weight
        bias = torch.zeros(len(weight)) if affine.bias is None else affine.bias
        if gated:
            order = torch.arange(len(weight)).view(2, -1, LANES).transpose(0, 1).flatten()
            weight, bias = weight[order], bias[order]
        if padding := -len(weight) % WIDTH:
            weight, bias = pad(weight, (0, 0, 0, padding)), pad(bias, (0, padding))
        pairs = weight.contiguous().view(torch.int32).view(len(weight) // WIDTH, WIDTH, -1).transpose(1, 2)
        if len(self._rest) < pairs.numel():
            self._rest = aligned((max(pairs.numel(), _BLOCK_BYTES // 4),), np.int32)
        panels, self._rest = self._rest[: pairs.numel()].reshape(pairs.shape), self._rest[pairs.numel() :]
        torch.from_numpy(panels).copy_(pairs)
        if not (updates := affine.updates):
            return Packed(panels, floats(bias))
        factors = {name: self._aside._pack_factors(it, gated) for name, it in updates.factors.items()}
        return Packed(panels, floats(bias), PackedUpdates(updates.routing, factors))

    def _pack_factors(self, factors: LowRank, gated: bool) -> tuple[Packed, Packed]:
        up = pad(factors.up, (0, -len(factors.down) % WIDTH))
        return self.pack(Affine(factors.down, None)), self.pack(Affine(up, None), gated=gated)
