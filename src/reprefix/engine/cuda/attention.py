"""Attention in place over pages, in the plain backend's layout. A row of `qkv` is [head, size]: all the
queries, then the keys, then the values.
"""

import triton
import triton.language as tl

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cuda.tiling import TILE_FIELDS

TILE_QUERIES = 64
_QUERIES, _FIELDS, _PAGE = tl.constexpr(TILE_QUERIES), tl.constexpr(TILE_FIELDS), tl.constexpr(PAGE_TOKENS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query that sees nothing in a tile gives no NaN


@triton.jit  # type: ignore[untyped-decorator]
def deposit(
    qkv: tl.tensor,
    norms: tl.tensor,
    epsilon: float,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    kv: tl.tensor,
    page_stride: int,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_heads: tl.constexpr,
) -> None:
    """Norm and rotate, unless `norms` or `cos` is None. Queries stay in `qkv`; the rest go to their slot."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    column = tl.arange(0, padded_size // 2)[None, :]
    half: tl.constexpr = size // 2
    present = (head < heads + 2 * kv_heads) & (column < half)
    is_query, is_value = head < heads, head >= heads + kv_heads
    source = qkv + (row * (heads + 2 * kv_heads) + head) * size + column
    raw_low, raw_high = tl.load(source, present, 0.0), tl.load(source + half, present, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if norms is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / size + epsilon)
        weights = norms + tl.where(is_query, 0, size) + column
        low *= shrink * tl.load(weights, present, 0.0)
        high *= shrink * tl.load(weights + half, present, 0.0)
    if cos is not None:
        along = tl.load(cos + row * size + column, column < half, 0.0)
        across = tl.load(sin + row * size + column, column < half, 0.0)
        low, high = low * along - high * across, high * along + low * across
    tl.store(source, low, present & is_query)
    tl.store(source + half, high, present & is_query)
    slot = tl.load(slots + row)
    plane = tl.where(is_value, 2 * (head - heads - kv_heads) + 1, 2 * (head - heads))
    target = kv + slot // _PAGE * page_stride + (plane * _PAGE + slot % _PAGE) * size + column
    stored = present & ~is_query & (slot >= 0)  # padding has no slot
    tl.store(target, tl.where(is_value, raw_low, low), stored)
    tl.store(target + half, tl.where(is_value, raw_high, high), stored)


@triton.jit(do_not_specialize=["window"])  # type: ignore[untyped-decorator]
def attend(
    qkv: tl.tensor,
    kv: tl.tensor,
    page_stride: int,
    tiles: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    scale: float,
    window: int,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """One tile and KV head. Each query leaves a partial result, and the log2 of its softmax's denominator."""
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * _FIELDS
    top, bottom = tl.load(tile), tl.load(tile + 1)
    if top == bottom:  # padding
        return
    group: tl.constexpr = heads // kv_heads
    row = top + tl.arange(0, _QUERIES) // group
    head = kv_head * group + tl.arange(0, _QUERIES) % group
    column, offset = tl.arange(0, padded_size)[None, :], tl.arange(0, _PAGE)
    live, inside = row < bottom, column < size
    position = tl.load(positions + tl.minimum(row, bottom - 1)).to(tl.int32)
    source = qkv + (row * (heads + 2 * kv_heads) + head)[:, None] * size + column
    queries = tl.load(source, live[:, None] & inside, 0.0)
    first = tl.maximum(tl.load(tile + 2).to(tl.int32), (tl.min(position) - window + 1) // _PAGE)
    table, in_page = tables + tl.load(tile + 4), (2 * kv_head * _PAGE + offset[:, None]) * size + column
    peak, total = tl.full([_QUERIES], _NO_PEAK, tl.float32), tl.zeros([_QUERIES], tl.float32)
    result = tl.zeros([_QUERIES, padded_size], tl.float32)
    for index in range(first, tl.load(tile + 3).to(tl.int32)):
        page = kv + tl.load(table + index) * page_stride
        scores = tl.dot(queries, tl.trans(tl.load(page + in_page, inside, 0.0))) * scale
        age = position[:, None] - offset[None, :] - index * _PAGE
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(page + _PAGE * size + in_page, inside, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * shrink[:, None])
        peak, total = higher, total * shrink + tl.sum(weights, 1)
    total = tl.maximum(total, 1.0)  # the peak alone weighs 1, so this changes only a 0
    place = (tl.load(bounds + row, live, 0) + tl.load(tile + 5)) * heads + head
    tl.store(partials + place[:, None] * size + column, result / total[:, None], live[:, None] & inside)
    tl.store(masses + place, peak + tl.log2(total), live)


@triton.jit  # type: ignore[untyped-decorator]
def merge(
    partials: tl.tensor,
    masses: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_heads: tl.constexpr,
    block_parts: tl.constexpr,
) -> None:
    """Average a row's partial results by their masses. Padding has none, and gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    column = tl.arange(0, padded_size)[None, :]
    peak, total = tl.full([block_heads, 1], _NO_PEAK, tl.float32), tl.zeros([block_heads, 1], tl.float32)
    result = tl.zeros([block_heads, padded_size], tl.float32)
    stop = tl.load(bounds + row + 1)
    for start in range(tl.load(bounds + row), stop, block_parts):
        part = start + tl.arange(0, block_parts)[:, None, None]
        place, present = part * heads + head, (part < stop) & (head < heads)
        mass = tl.load(masses + place, present, float("-inf"))
        partial = tl.load(partials + place * size + column, present & (column < size), 0.0)
        higher = tl.maximum(peak, tl.max(mass, 0))
        weights, shrink = tl.exp2(mass - higher), tl.exp2(peak - higher)
        result = result * shrink + tl.sum(weights * partial, 0)
        peak, total = higher, total * shrink + tl.sum(weights, 0)
    target = out + (row * heads + head) * size + column
    tl.store(target, result / tl.maximum(total, 1.0), (head < heads) & (column < size))
