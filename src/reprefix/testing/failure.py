"""How a broken cache reads in a test's output."""

from collections.abc import Sequence

from reprefix.diagnosis import TITLES, Miss
from reprefix.errors import ReprefixError

_MOST_SHOWN = 3


class CacheAssertionError(ReprefixError, AssertionError):
    """`misses` pairs each miss with the index of its request, costliest first."""

    def __init__(self, summary: str, misses: Sequence[tuple[int, Miss]] = ()) -> None:
        self.misses = sorted(misses, key=lambda each: -each[1].lost_tokens)
        worst = {(miss.cause, miss.path): (index, miss) for index, miss in reversed(self.misses)}
        shown = [each for each in self.misses if each in worst.values()][:_MOST_SHOWN]
        super().__init__("\n\n".join([summary, *(_explained(*each) for each in shown)]))


def _explained(index: int, miss: Miss) -> str:
    lines = [f"{miss.cause}: {TITLES[miss.cause]}. {miss.detail}".rstrip()]
    place = f", at {miss.path}" * bool(miss.path) + f", character {miss.offset}" * (miss.offset is not None)
    lines.append(f"  request {index + 1} against request {miss.earlier + 1}{place}")
    if miss.before is not None or miss.after is not None:
        lines += [f"  - {miss.before!r}", f"  + {miss.after!r}"]
    return "\n".join([*lines, f"  Fix: {miss.fix}"])
