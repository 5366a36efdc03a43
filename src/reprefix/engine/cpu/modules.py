"""The modules that the packed backend swaps into a network, and the step that they share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reprefix.engine.anatomy import Affine, LayerParts
from reprefix.engine.batching import Batch
from reprefix.engine.cpu.attention import STATE_EXTRA, attend, deposit
from reprefix.engine.cpu.linear import ADD, GATE, SET, normalize
from reprefix.engine.cpu.packing import NO_NORM, Packer, floats
from reprefix.engine.cpu.simd import OPERAND, Array
from reprefix.engine.network import Shape

_NO_HEAD_NORMS = np.empty((2, 0), np.float32)
_NO_ANGLES = np.empty((0, 0), np.float32)
_NO_WINDOW = 1 << 40
_OPERAND = torch.from_numpy(np.empty(0, OPERAND)).dtype


def _empty(*shape: int, dtype: torch.dtype = _OPERAND) -> Array:
    return torch.empty(shape, dtype=dtype).numpy()


@dataclass(frozen=True, slots=True)
class _Rows:
    """Where some rows stand, and the buffers that each layer uses for them in turn."""

    positions: Array
    owners: Array
    state: Array
    attended: Array
    normed: Array


class PackedStep:
    def __init__(self, batch: Batch, kv: Array, shape: Shape, splits: int) -> None:
        self.batch = batch
        self._kv, self._shape, self._splits = kv, shape, splits
        self._group = shape.heads // shape.kv_heads
        self.rows = self.select(slice(None))
        self.qkv = _empty(
            len(batch.tokens), (shape.heads + 2 * shape.kv_heads) * shape.head_size, dtype=torch.float32
        )
        self.queries = _empty(shape.kv_heads, len(batch.tokens), self._group, shape.head_size)
        self.angles: tuple[Array, Array] | None = None

    def select(self, which: Array | slice) -> _Rows:
        shape, positions = self._shape, self.batch.positions[which]
        state = self._splits, shape.kv_heads, len(positions), self._group, shape.head_size + STATE_EXTRA
        return _Rows(
            positions,
            self.batch.owners[which],
            state=_empty(*state, dtype=torch.float32),
            attended=_empty(len(positions), shape.heads * shape.head_size),
            normed=_empty(len(positions), shape.hidden_size),
        )

    def deposit(self, layer: int, norms: Array, epsilon: float, cos: Array, sin: Array) -> None:
        deposit(self.qkv, norms, epsilon, cos, sin, self.batch.slots, self._kv, layer, self.queries)

    def read(self, layer: int, queries: Array, rows: _Rows, scale: float, window: int | None) -> None:
        tables, window = self.batch.tables, window or _NO_WINDOW
        attend(
            queries,
            rows.positions,
            rows.owners,
            tables,
            self._kv,
            layer,
            scale,
            window,
            rows.state,
            rows.attended,
        )

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        torch.cat(
            [states.flatten(1) for states in (query, key, value)], dim=1, out=torch.from_numpy(self.qkv)
        )
        self.deposit(layer, _NO_HEAD_NORMS, 0.0, _NO_ANGLES, _NO_ANGLES)
        self.read(layer, self.queries, self.rows, float(scale), window)
        attended = torch.from_numpy(self.rows.attended)
        widened = attended.view(torch.bfloat16) if torch.uint16 == _OPERAND else attended
        return widened.to(torch.float32, copy=True).view(query.shape)


class PackedLinear(nn.Module):
    def __init__(self, affine: Affine, packer: Packer) -> None:
        super().__init__()
        self._packed = packer.pack(affine)
        self._outputs = len(affine.weight)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).contiguous().numpy()
        operands, out = _empty(*rows.shape), torch.empty(len(rows), len(self._packed.bias))
        normalize(rows, NO_NORM, 0.0, operands)
        self._packed.apply(operands, SET, out.numpy())
        return torch.unflatten(out[:, : self._outputs], 0, x.shape[:-1])


class FusedLayer(nn.Module):
    """A whole decoder layer in eight kernel calls. It updates the hidden states in place."""

    def __init__(self, parts: LayerParts, packer: Packer, *, last: bool) -> None:
        super().__init__()
        self._index, self._last = parts.index, last
        self._epsilon, self._scale, self._window = float(parts.epsilon), float(parts.scale), parts.window
        self._attention_norm, self._mlp_norm = floats(parts.attention_norm), floats(parts.mlp_norm)
        self._head_norms = _NO_HEAD_NORMS if parts.head_norms is None else floats(parts.head_norms)
        self._qkv, self._output = packer.pack(parts.qkv), packer.pack(parts.output)
        self._gate_up, self._down = packer.pack(parts.gate_up, gated=True), packer.pack(parts.down)
        self._inner_size = parts.down.weight.shape[1]

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: PackedStep, **_: Any
    ) -> Tensor:
        x, rows, queries = hidden.numpy()[0], step.rows, step.queries
        if step.angles is None:
            step.angles = floats(position_embeddings[0][0]), floats(position_embeddings[1][0])
        normalize(x, self._attention_norm, self._epsilon, rows.normed)
        self._qkv.apply(rows.normed, SET, step.qkv)
        step.deposit(self._index, self._head_norms, self._epsilon, *step.angles)
        if self._last and len(sampled := step.batch.sampled) < len(x):
            # Once their KV is stored, nothing reads the rows that are not sampled.
            x, rows, queries = x[sampled], step.select(sampled), queries.take(sampled, axis=1)
            hidden = torch.from_numpy(x)[None]
        step.read(self._index, queries, rows, self._scale, self._window)
        self._output.apply(rows.attended, ADD, x)
        normalize(x, self._mlp_norm, self._epsilon, rows.normed)
        inner = _empty(len(x), self._inner_size)
        self._gate_up.apply(rows.normed, GATE, inner)
        self._down.apply(inner, ADD, x)
        return hidden
