"""Cuts a batch's attention into tiles: some neighbouring rows against a run of pages that they all have.

Invariant: the tiles of a row cover each page up to its own exactly once, and their parts count up from 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from reprefix.engine.batching import PAGE_TOKENS, Batch, Indices

TILE_FIELDS = 6
_MIN_TILE_PAGES = 2  # a shorter tile costs more to merge than it saves

_Run = tuple[int, int, int, int]  # first row, end of rows, first page, end of pages


@dataclass(frozen=True, slots=True)
class Tiling:
    """A tile is: first row, end of rows, first page, end of pages, start of its table, part."""

    tiles: Indices  # [tile, TILE_FIELDS], the longest first
    bounds: Indices  # row r has the partial results from bounds[r] up to bounds[r + 1]

    @classmethod
    def of(cls, batch: Batch, tile_rows: int, wanted: int) -> "Tiling":
        """Long runs are split until there are about `wanted` tiles, so that one token can fill the card."""
        rows, width = len(batch.tokens), batch.tables.shape[1]
        reach = batch.positions // PAGE_TOKENS + 1
        differs = np.diff(batch.tables, axis=0, append=-1) != 0
        # How many pages each row has in common with the next.
        common = np.where(np.diff(batch.owners), differs.argmax(1)[batch.owners[:-1]], width)
        shared, ends = common.tolist(), reach.tolist()
        runs = [
            run
            for top in range(0, rows, tile_rows)
            for run in _runs(shared, ends, top, min(top + tile_rows, rows), 0)
        ]
        length = max(_MIN_TILE_PAGES, -(-sum(stop - start for *_, start, stop in runs) // wanted))
        tables, parts, tiles = (batch.owners * width).tolist(), [0] * rows, []
        for top, bottom, start, stop in runs:
            for part, page in enumerate(range(start, stop, length), parts[top]):
                tiles.append((top, bottom, page, min(page + length, stop), tables[top], part))
            parts[top:bottom] = [part + 1] * (bottom - top)
        tiles.sort(key=lambda tile: tile[2] - tile[3])
        return cls(np.array(tiles, np.int64), np.cumsum([0, *parts]))


def _runs(shared: list[int], ends: list[int], top: int, bottom: int, start: int) -> Iterator[_Run]:
    """The pages from `start` that all these rows have, then those of each branch beneath."""
    end = max(ends[top:bottom])
    stop = min([end, *shared[top : bottom - 1]])
    if stop > start:
        yield top, bottom, start, stop
    if stop < end:
        forks = [row + 1 for row in range(top, bottom - 1) if shared[row] == stop]
        for branch in pairwise([top, *forks, bottom]):
            yield from _runs(shared, ends, *branch, stop)
