"""Linear layers over packed weights, with what comes before and after them fused in."""

import math

import numpy as np

from reprefix.engine.cpu.simd import (
    LANES,
    Array,
    address,
    exp2,
    fma,
    lane_sum,
    load,
    routine,
    scratch,
    splat,
    sqrt,
    store,
)
from reprefix.engine.cpu.team import fork, kernel, share
from reprefix.engine.cpu.tile import PAIR_BYTES, ROWS, WIDTH, tile

# What becomes of a product. GATE takes a panel's halves as gate and value, and writes the next operand.
SET, ADD, GATE = range(3)
_BLOCK_ROWS = 16 * ROWS
_TILE_ITEMS = ROWS * WIDTH
LOG2_E = math.log2(math.e)


@kernel
def multiply(x: Array, panels: Array, bias: Array, ending: int, out: Array, gated: Array) -> None:
    """`panels` is [columns / WIDTH, depth / 2, WIDTH]. The result goes to `gated` or `out`, by `ending`.

    With GATE, an `out` that is not empty is added before the gate.
    """
    fork(_multiply, (x, panels, bias, ending, out, gated))


@routine
def _multiply(x: Array, panels: Array, bias: Array, ending: int, out: Array, gated: Array) -> None:
    rows, depth = x.shape
    count, pairs, _ = panels.shape
    sums = scratch(_TILE_ITEMS, np.float32)
    blocks = -(-rows // _BLOCK_ROWS)
    tiles = -(-rows // ROWS)
    start, stop = share(count * blocks)
    for item in range(start, stop):
        panel, block = item // blocks, item % blocks
        weights = address(panels, panel * pairs * WIDTH)
        low, high = load(bias, panel * WIDTH), load(bias, panel * WIDTH + LANES)
        for index in range(tiles * block // blocks, tiles * (block + 1) // blocks):
            first = index * ROWS
            height = min(ROWS, rows - first)
            # Each tile fetches its share of the next panel, so that memory and arithmetic overlap.
            ahead = address(weights, pairs * WIDTH * (tiles + index) // tiles)
            left = address(x, first * depth)
            tile(height, pairs, left, depth, weights, WIDTH, sums, WIDTH, False, ahead, PAIR_BYTES // tiles)
            for row in range(height):
                a, b = load(sums, row * WIDTH) + low, load(sums, row * WIDTH + LANES) + high
                at = ((first + row) * count + panel) * WIDTH
                if ending != SET and out.size:
                    a, b = a + load(out, at), b + load(out, at + LANES)
                if ending == GATE:
                    store(gated, at // 2, a * b / (splat(1.0) + exp2(a * splat(-LOG2_E))))
                    continue
                store(out, at, a)
                store(out, at + LANES, b)


@kernel
def normalize(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    """RMS norm of each row, written as an operand. An empty weight only converts."""
    fork(_normalize, (x, weight, epsilon, out))


@routine
def _normalize(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    rows, width = x.shape
    start, stop = share(rows)
    for row in range(start, stop):
        rms_norm(address(x, row * width), width, weight, epsilon, address(out, row * width))


@routine
def rms_norm(x: Array, width: int, weight: Array, epsilon: float, out: Array) -> None:
    if not weight.size:
        for at in range(0, width, LANES):
            store(out, at, load(x, at))
        return
    squares = splat(0.0)
    for at in range(0, width, LANES):
        squares = fma(load(x, at), load(x, at), squares)
    scale = splat(1.0) / sqrt(fma(lane_sum(squares), splat(1 / width), splat(epsilon)))
    for at in range(0, width, LANES):
        store(out, at, load(x, at) * scale * load(weight, at))
