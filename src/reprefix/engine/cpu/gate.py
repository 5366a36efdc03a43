"""The gate as a step of its own, for sums that an adapter adds to first. It gives the bits of `GATE`."""

from reprefix.engine.cpu.linear import LOG2_E
from reprefix.engine.cpu.simd import LANES, Array, exp2, load, routine, splat, store
from reprefix.engine.cpu.team import fork, kernel, share
from reprefix.engine.cpu.tile import WIDTH


@kernel
def gate(sums: Array, out: Array) -> None:
    fork(_gate, (sums, out))


@routine
def _gate(sums: Array, out: Array) -> None:
    start, stop = share(sums.size // WIDTH)
    for panel in range(start, stop):
        a, b = load(sums, panel * WIDTH), load(sums, panel * WIDTH + LANES)
        store(out, panel * LANES, a * b / (splat(1.0) + exp2(a * splat(-LOG2_E))))
