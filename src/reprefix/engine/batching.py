"""One step's work, in the plain form that the scheduler hands to the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

PAGE_TOKENS = 64

Indices = np.ndarray[Any, np.dtype[np.int64]]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. Position p has its KV in page `table[p // PAGE_TOKENS]`."""

    tokens: Sequence[int]
    start: int
    table: Sequence[int]
    sampled: bool  # whether the logits after its last token are wanted
    adapter: str | None = None
    features: Any = None  # a tensor with a row for each negative token, which stands for part of an image

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end, a row for each token."""

    spans: Sequence[Span]
    tokens: Indices
    positions: Indices
    owners: Indices  # each row's span
    slots: Indices  # where each row's KV goes: page * PAGE_TOKENS + offset
    tables: Indices  # [span, logical page], padded with page 0
    sampled: Indices  # the rows whose logits are wanted

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Batch":
        lengths = np.array([len(span.tokens) for span in spans], np.int64)
        ends = lengths.cumsum()
        owners = np.repeat(np.arange(len(spans), dtype=np.int64), lengths)
        positions = np.arange(ends[-1]) + (np.array([span.end for span in spans]) - ends)[owners]
        tables = np.zeros((len(spans), max(len(span.table) for span in spans)), np.int64)
        for row, span in zip(tables, spans, strict=True):
            row[: len(span.table)] = span.table
        slots = tables[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        return cls(
            spans, tokens, positions, owners, slots, tables, ends[[span.sampled for span in spans]] - 1
        )
