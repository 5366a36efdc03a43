"""The plans as text for a terminal."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from reprefix.sizes import format_bytes, format_count

if TYPE_CHECKING:  # each plan loads only its own module, to start quickly
    from reprefix.plan.capacity import Point
    from reprefix.plan.cost import Estimate, FineTuning, Strategy
    from reprefix.plan.memory import Footprint

_PLOT_WIDTH = 40


def memory_lines(found: "Footprint", memory: int | None) -> Iterator[str]:
    rows = [
        ("KV for each token", f"{found.bytes_per_token:,} bytes", format_bytes(found.bytes_per_token)),
        (f"KV for {found.tokens:,} tokens", f"{found.bytes:,} bytes", format_bytes(found.bytes)),
    ]
    if (whole := found.bytes_without_windows) > found.bytes:
        rows.append(("  if windows keep every token", f"{whole:,} bytes", format_bytes(whole)))
    if found.weight_bytes:
        rows.append(("Weights", "", format_bytes(found.weight_bytes)))
    yield from _table(rows)
    if memory is None:
        yield "\nGive --memory, such as 24GiB, to see how many sequences fit."
    else:
        beside = "beside the weights" if found.weight_bytes else "with no weights counted (see --weights)"
        yield f"\nSequences that fit in {format_bytes(memory)} {beside}: {found.sequences:,}"


def cost_lines(found: "Estimate") -> Iterator[str]:
    from reprefix.plan.cost import DAYS_A_YEAR

    costs = {"none": found.uncached_usd_per_day} | {way.name: way.usd_per_day for way in found.strategies}
    cheapest = min(costs, key=lambda name: round(costs[name], 4))  # of equals, the simplest

    def row(name: str, hits: str, daily: float, pays: str = "") -> tuple[str, ...]:
        name += " *" if name == cheapest else ""
        return name, hits, _usd(daily), _usd(daily * DAYS_A_YEAR), pays

    rows = [("Caching", "Hits", "A day", "A year", "Pays from"), row("none", "", found.uncached_usd_per_day)]
    rows += [
        row(way.name, f"{way.hit_rate:.1%}", way.usd_per_day, _break_even(way)) for way in found.strategies
    ]
    yield from _table(rows)
    yield "\n* The cheapest. Only the prefix is counted: the rest of a request costs the same in every row."
    for way in found.strategies:
        if way.storage_usd_per_day:
            yield f"The {way.name} includes {_usd(way.storage_usd_per_day)} a day of storage."
    if found.fine_tuning:
        yield _fine_tuning(found.fine_tuning)


def capacity_lines(points: "Sequence[Point]", complete: bool) -> Iterator[str]:
    """`complete` says that the last point holds everything."""
    rows = [("Cache tokens", "Hit rate")]
    rows += [(format_count(point.capacity_tokens), f"{point.hit_rate:.3f}") for point in points]
    if complete:
        rows[-1] = (f"all ({rows[-1][0]})", rows[-1][1])
    best = max(point.hit_rate for point in points) or 1
    bars = ["", *("█" * round(_PLOT_WIDTH * point.hit_rate / best) * complete for point in points)]
    return (f"{line}  {bar}".rstrip() for line, bar in zip(_table(rows), bars, strict=True))


def _break_even(way: "Strategy") -> str:
    if way.break_even_requests_per_day is None:
        return ""
    if not way.break_even_requests_per_day:
        return "the first hit"
    hits = f"{way.break_even_hit_rate:.1%} hits, " if way.break_even_hit_rate else ""
    return f"{hits}{way.break_even_requests_per_day:,.1f} requests a day"


def _fine_tuning(tuned: "FineTuning") -> str:
    cost = f"\nFine-tuned, it costs {_usd(tuned.usd_per_day)} a day"
    if tuned.payback_days is None:
        return f"{cost}, which is no less: the training never pays back."
    saved, days = _usd(tuned.saved_usd_per_day), tuned.payback_days
    return f"{cost}, {saved} less: the training pays back in {days:,.1f} days."


def _usd(amount: float) -> str:
    return f"${amount:,.{4 if 0 < amount < 0.1 else 2}f}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join((name.ljust(first), *map(str.rjust, cells, others)))
