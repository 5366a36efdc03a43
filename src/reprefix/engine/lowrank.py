"""Adds each row's adapter to the linear layers' results, so that one batch serves several adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn

from reprefix.engine.batching import Span

Runs = Sequence[tuple[str, slice]]


@dataclass(frozen=True, slots=True)
class LowRank:
    """The weight `up @ down`, with the adapter's scale in it."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


class Routing:
    """Which rows belong to which adapter now. Transformers hands a linear layer nothing but its input."""

    def __init__(self) -> None:
        self.follow(())

    def follow(self, spans: Sequence[Span]) -> None:
        self._all = _runs([(span.adapter, len(span.tokens)) for span in spans])
        sampled = [(span.adapter, 1) for span in spans if span.sampled]
        self._sampled, self._sampled_rows = _runs(sampled), len(sampled)

    def give_all_to(self, adapter: str | None) -> None:
        self._all = self._sampled = [] if adapter is None else [(adapter, slice(None))]

    def runs(self, rows: int) -> Runs:
        """A layer sees either all of a batch's rows or the sampled ones."""
        return self._sampled if rows == self._sampled_rows else self._all


@dataclass(frozen=True, slots=True)
class Updates:
    """What each adapter adds to one linear map."""

    routing: Routing
    factors: Mapping[str, LowRank]

    @classmethod
    def join(cls, parts: Sequence["Updates | None"], outputs: Sequence[int]) -> "Updates | None":
        """The updates of maps that have one input, and whose outputs stand side by side."""
        present = [part for part in parts if part]
        if not present:
            return None
        factors = {}
        for adapter in {adapter for part in present for adapter in part.factors}:
            pieces = [part.factors.get(adapter) if part else None for part in parts]
            down = torch.cat([piece.down for piece in pieces if piece])
            ups = [
                piece.up if piece else down.new_empty((size, 0))
                for piece, size in zip(pieces, outputs, strict=True)
            ]
            factors[adapter] = LowRank(down, torch.block_diag(*ups))  # type: ignore[no-untyped-call]
        return cls(present[0].routing, factors)

    def active(self, rows: int) -> Runs:
        return [run for run in self.routing.runs(rows) if run[0] in self.factors]

    def add(self, x: Tensor, out: Tensor) -> None:
        """`x` is [row, inputs] and `out` is [row, outputs]."""
        for adapter, rows in self.active(len(x)):
            factors = self.factors[adapter]
            # The packed path widens the activations of a layer that it cannot pack.
            out[rows].addmm_(x[rows] @ factors.down.T.to(x.dtype), factors.up.T.to(x.dtype))


class Adapted(nn.Module):
    """A linear layer that some adapter changes."""

    def __init__(self, base: nn.Module, updates: Updates) -> None:
        super().__init__()
        self.base, self.updates = base, updates

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.base(x)
        self.updates.add(x.flatten(0, -2), out.view(-1, out.shape[-1]))
        return out


def _runs(counts: Sequence[tuple[str | None, int]]) -> Runs:
    runs, start = [], 0
    for adapter, group in groupby(counts, key=lambda entry: entry[0]):
        stop = start + sum(count for _, count in group)
        if adapter is not None:
            runs.append((adapter, slice(start, stop)))
        start = stop
    return runs
