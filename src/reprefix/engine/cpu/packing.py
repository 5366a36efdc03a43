"""Weights rearranged for the tile kernel, in memory that huge pages can back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reprefix.engine.anatomy import Affine
from reprefix.engine.backend import ALIGNMENT
from reprefix.engine.cpu.linear import GATE, multiply
from reprefix.engine.cpu.simd import LANES, OPERAND, Array
from reprefix.engine.cpu.tile import WIDTH

_BLOCK_BYTES = 256 << 20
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

    def apply(self, x: Array, ending: int, out: Array) -> None:
        if ending == GATE:
            multiply(x, self.panels, self.bias, ending, _NO_FLOATS, out)
        else:
            multiply(x, self.panels, self.bias, ending, out, _NO_OPERANDS)


class Packer:
    """Lays matrices end to end in the order given, so that a step reads one stream."""

    def __init__(self) -> None:
        self._rest = aligned((0,), np.int32)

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
        return Packed(panels, floats(bias))
