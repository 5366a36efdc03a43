"""Attention in place over pages.

`kv` is [page, layer, KV head, keys or values, PAGE_TOKENS * size / 2] of bfloat16 pairs, each laid out as
the right side of a tile: keys as [size / 2, token] and values as [token / 2, size].
`queries` is [KV head, token, query of its group, size], so all that one page serves lie side by side.
"""

import numpy as np

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cpu.linear import LOG2_E, rms_norm
from reprefix.engine.cpu.simd import (
    LANES,
    OPERAND,
    Array,
    address,
    any_above,
    exp2,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    routine,
    scratch,
    splat,
    store,
)
from reprefix.engine.cpu.team import barrier, claim, fork, kernel, share
from reprefix.engine.cpu.tile import PAIR_BYTES, ROWS, WIDTH, tile

MAX_HEAD_SIZE = 512
STATE_EXTRA = 2 * LANES  # a query's state is its weighted values, then its total weight and its peak score
MAX_GROUP = 96  # also the queries that a thread takes through the pages together
_BLOCK_STATE = MAX_GROUP * (MAX_HEAD_SIZE + STATE_EXTRA)
_TILE_SCORES = ROWS * PAGE_TOKENS
_MASKED, _NO_PEAK = -1e30, -1e20
_HEADROOM = 6.0  # the peak moves only when a score passes it by this many doublings, which is rare


@kernel
def deposit(
    qkv: Array,
    norms: Array,
    epsilon: float,
    cos: Array,
    sin: Array,
    slots: Array,
    kv: Array,
    layer: int,
    queries: Array,
) -> None:
    """Norm and rotate each head of `qkv`, where `norms` and `cos` have columns, and put it in its place."""
    fork(_deposit, (qkv, norms, epsilon, cos, sin, slots, kv, kv.view(np.uint16), layer, queries))


@routine
def _deposit(
    qkv: Array,
    norms: Array,
    epsilon: float,
    cos: Array,
    sin: Array,
    slots: Array,
    kv: Array,
    kv_halves: Array,
    layer: int,
    queries: Array,
) -> None:
    kv_heads, tokens, group, size = queries.shape
    head, rounded = scratch(MAX_HEAD_SIZE, np.float32), scratch(MAX_HEAD_SIZE, np.uint16)
    start, stop = share(kv_heads * tokens)
    for item in range(start, stop):
        kv_head, token = item // tokens, item % tokens
        row = address(qkv, token * qkv.shape[1])
        page, offset = slots[token] // PAGE_TOKENS, slots[token] % PAGE_TOKENS
        for member in range(group + 1):
            is_key = member == group
            index = kv_heads * group + kv_head if is_key else kv_head * group + member
            rms_norm(address(row, index * size), size, norms[np.int64(is_key)], epsilon, head)
            _rotate(head, cos.shape[1], address(cos, token * size), address(sin, token * size))
            for at in range(0, size, LANES):
                if is_key:
                    store(rounded, at, load(head, at))
                else:
                    store(queries, (item * group + member) * size + at, load(head, at))
        keys = address(kv_halves, 2 * (_page_at(kv, page, layer, kv_head) + offset))
        for at in range(0, size, 2):
            keys[at * PAGE_TOKENS], keys[at * PAGE_TOKENS + 1] = rounded[at], rounded[at + 1]
        for at in range(0, size, LANES):
            store(rounded, at, load(row, (kv_heads * (group + 1) + kv_head) * size + at))
        pair = _page_at(kv, page, layer, kv_head) + kv.shape[4] + offset // 2 * size
        values = address(kv_halves, 2 * pair + offset % 2)
        for at in range(size):
            values[2 * at] = rounded[at]


@routine
def _rotate(head: Array, size: int, cos: Array, sin: Array) -> None:
    for at in range(0, size // 2, LANES):
        low, high = load(head, at), load(head, size // 2 + at)
        store(head, at, low * load(cos, at) - high * load(sin, at))
        store(head, size // 2 + at, high * load(cos, at) + low * load(sin, at))


@routine
def _page_at(kv: Array, page: int, layer: int, kv_head: int) -> int:
    _, layers, kv_heads, _, items = kv.shape
    return int(((page * layers + layer) * kv_heads + kv_head) * 2 * items)


@kernel
def attend(
    queries: Array,
    positions: Array,
    owners: Array,
    tables: Array,
    kv: Array,
    layer: int,
    scale: float,
    window: int,
    state: Array,
    out: Array,
) -> None:
    """Each token attends to the `window` positions up to its own, through the page table `tables[owner]`.

    `state` is [split, KV head, token, query, size + STATE_EXTRA]. Splits take pages in turn, which lets
    more threads than there are heads serve one token.
    """
    counter = scratch(1, np.int64)
    counter[0] = 0
    fork(
        _attend, (queries, positions, owners, tables, kv, layer, scale * LOG2_E, window, state, counter, out)
    )


@routine
def _attend(
    queries: Array,
    positions: Array,
    owners: Array,
    tables: Array,
    kv: Array,
    layer: int,
    scale: float,
    window: int,
    state: Array,
    counter: Array,
    out: Array,
) -> None:
    splits, kv_heads, tokens, group, stride = state.shape
    size = stride - STATE_EXTRA
    # Working in `state` itself would let one core's prefetcher take lines that the next core is writing.
    states = scratch(_BLOCK_STATE, np.float32)
    block_tokens = MAX_GROUP // group
    blocks = -(-tokens // block_tokens)
    while True:
        item = claim(counter)
        if item >= splits * kv_heads * blocks:
            break
        part, block = item // blocks, blocks - 1 - item % blocks
        split, kv_head = part // kv_heads, part % kv_heads
        start, stop = block * block_tokens, min(tokens, (block + 1) * block_tokens)
        last = 0
        for token in range(start, stop):
            last = max(last, positions[token])
        for row in range((stop - start) * group):
            for at in range(0, stride, LANES):
                store(states, row * stride + at, splat(_NO_PEAK if at > size else 0.0))
        run = _next_run(positions, owners, tables, window, start, stop, last, splits, split, start)
        while run[1] < run[2]:
            index, token, end, page = run
            # Looking one run ahead lets its page arrive from memory while this one is read.
            run = _next_run(positions, owners, tables, window, start, stop, last, splits, index, end)
            _attend_page(
                address(queries, (kv_head * tokens + token) * group * size),
                address(states, (token - start) * group * stride),
                address(positions, token),
                end - token,
                group,
                size,
                address(kv, _page_at(kv, page, layer, kv_head)),
                address(kv, _page_at(kv, run[3], layer, kv_head)),
                index * PAGE_TOKENS,
                scale,
                window,
            )
        for at in range(0, (stop - start) * group * stride, LANES):
            store(state, (part * tokens + start) * group * stride + at, load(states, at))
    barrier()
    _merge(state, out)


@routine
def _next_run(
    positions: Array,
    owners: Array,
    tables: Array,
    window: int,
    start: int,
    stop: int,
    last: int,
    splits: int,
    index: int,
    token: int,
) -> tuple[int, int, int, int]:
    """The next neighbours that read one page together, from `token` at the table's `index` on.

    Returns the index, the neighbours' start and stop, and the page. There are none after the last run.
    """
    for later in range(index, last // PAGE_TOKENS + 1, splits):
        first = later * PAGE_TOKENS
        for begin in range(token if later == index else start, stop):
            end, page = begin, tables[owners[begin], later]
            while end < stop and tables[owners[end], later] == page:
                if not first <= positions[end] < first + PAGE_TOKENS + window - 1:
                    break
                end += 1
            if end > begin:
                return later, begin, end, page
    return index, start, start, tables[owners[start], 0]


@routine
def _attend_page(
    queries: Array,
    states: Array,
    positions: Array,
    tokens: int,
    group: int,
    size: int,
    page: Array,
    upcoming: Array,
    first: int,
    scale: float,
    window: int,
) -> None:
    scores, weights = scratch(_TILE_SCORES, np.float32), scratch(_TILE_SCORES, OPERAND)
    rows, stride, items = tokens * group, size + STATE_EXTRA, PAGE_TOKENS * size // 2
    tiles = -(-rows // ROWS)
    step, fetched, token, member = PAIR_BYTES // tiles, 0, 0, 0
    for top in range(0, rows, ROWS):
        height, left = min(ROWS, rows - top), address(queries, top * size)
        for at in range(0, PAGE_TOKENS, WIDTH):
            keys, out, ahead = address(page, at), address(scores, at), address(upcoming, fetched)
            tile(height, size // 2, left, size, keys, PAGE_TOKENS, out, PAGE_TOKENS, False, ahead, step)
            fetched += size // 2 * step // 4
        for row in range(height):
            at, newest = row * PAGE_TOKENS, positions[token] - first
            for masked in range(newest + 1, PAGE_TOKENS):
                scores[at + masked] = _MASKED
            for masked in range(newest - window + 1):
                scores[at + masked] = _MASKED
            _weigh(
                address(scores, at), scale, address(states, (top + row) * stride), size, address(weights, at)
            )
            token, member = (token + 1, 0) if member + 1 == group else (token, member + 1)
        for at in range(0, size, WIDTH):
            values, out, ahead = (
                address(page, items + at),
                address(states, top * stride + at),
                address(upcoming, fetched),
            )
            tile(height, PAGE_TOKENS // 2, weights, PAGE_TOKENS, values, size, out, stride, True, ahead, step)
            fetched += PAGE_TOKENS // 2 * step // 4


@routine
def _weigh(scores: Array, scale: float, state: Array, size: int, weights: Array) -> None:
    """One page's step of a running softmax, for one query."""
    best, peak = load(scores, 0), load(state, size + LANES)
    for at in range(LANES, PAGE_TOKENS, LANES):
        best = maximum(best, load(scores, at))
    best = best * splat(scale)
    if any_above(best, peak + splat(_HEADROOM)):
        shrink, peak = exp2(peak - lane_max(best)), lane_max(best)
        for at in range(0, size + LANES, LANES):
            store(state, at, load(state, at) * shrink)
        store(state, size + LANES, peak)
    total = load(state, size)
    for at in range(0, PAGE_TOKENS, LANES):
        weight = exp2(fma(load(scores, at), splat(scale), splat(0.0) - peak))
        store(weights, at, weight)
        total = total + weight
    store(state, size, total)


@routine
def _merge(state: Array, out: Array) -> None:
    splits, kv_heads, tokens, group, stride = state.shape
    size, split_items = stride - STATE_EXTRA, state.size // splits
    start, stop = share(tokens * kv_heads)
    for item in range(start, stop):
        token, kv_head = item // kv_heads, item % kv_heads
        for member in range(group):
            merged = address(state, ((kv_head * tokens + token) * group + member) * stride)
            for split in range(1, splits):
                other = address(merged, split * split_items)
                mine, theirs = load(merged, size + LANES), load(other, size + LANES)
                peak = maximum(mine, theirs)
                keep, take = exp2(mine - peak), exp2(theirs - peak)
                for at in range(0, size + LANES, LANES):
                    store(merged, at, fma(load(merged, at), keep, load(other, at) * take))
                store(merged, size + LANES, peak)
            inverse = splat(1.0) / lane_sum(load(merged, size))
            for at in range(0, size, LANES):
                store(out, (item * group + member) * size + at, load(merged, at) * inverse)
