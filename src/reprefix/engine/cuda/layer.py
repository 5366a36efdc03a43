"""A Llama-like decoder layer in four matrix products and six small kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn.functional import linear

from reprefix.engine.anatomy import Affine, LayerParts
from reprefix.engine.cuda.step import TiledStep

_GATE_BLOCK = 1024


class FusedLayer(nn.Module):
    """It updates the hidden states in place."""

    def __init__(self, parts: LayerParts) -> None:
        super().__init__()
        self._parts = parts

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: TiledStep, **_: Any
    ) -> Tensor:
        x, parts = hidden[0], self._parts
        qkv = _project(x, parts.attention_norm, parts.epsilon, parts.qkv)
        step.deposit(parts.index, qkv, parts.head_norms, parts.epsilon, position_embeddings)
        _add(x, step.read(parts.index, qkv, parts.scale, parts.window), parts.output)
        gate_up = _project(x, parts.mlp_norm, parts.epsilon, parts.gate_up)
        size = gate_up.shape[1] // 2
        inner = x.new_empty((len(x), size))
        _gate[len(x), triton.cdiv(size, _GATE_BLOCK)](gate_up, inner, size, _GATE_BLOCK)
        _add(x, inner, parts.down)
        return hidden


def _project(x: Tensor, norm: Tensor, epsilon: float, affine: Affine) -> Tensor:
    normed, size = torch.empty_like(x), x.shape[1]
    _normalize[(len(x),)](x, norm, epsilon, normed, size, triton.next_power_of_2(size), num_warps=8)
    out = linear(normed, affine.weight, affine.bias)
    if affine.updates:
        affine.updates.add(normed, out)
    return out


def _add(x: Tensor, inputs: Tensor, affine: Affine) -> None:
    x.addmm_(inputs, affine.weight.T)
    if affine.bias is not None:
        x += affine.bias
    if affine.updates:
        affine.updates.add(inputs, x)


@triton.jit  # type: ignore[untyped-decorator]
def _normalize(
    x: tl.tensor, weights: tl.tensor, epsilon: float, out: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    start, column = tl.program_id(0) * size, tl.arange(0, block)
    row = tl.load(x + start + column, column < size, 0.0).to(tl.float32)
    scaled = row * tl.load(weights + column, column < size)
    tl.store(out + start + column, scaled * tl.rsqrt(tl.sum(row * row) / size + epsilon), column < size)


@triton.jit  # type: ignore[untyped-decorator]
def _gate(gate_up: tl.tensor, out: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> None:
    start, column = tl.program_id(0) * size, tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(gate_up + 2 * start + column, column < size).to(tl.float32)
    up = tl.load(gate_up + 2 * start + size + column, column < size)
    tl.store(out + start + column, gate * tl.sigmoid(gate) * up, column < size)
