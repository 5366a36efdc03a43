"""Help with a misspelt model."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(typed: str, names: Iterable[str]) -> str:
    """A line to add to an error, or nothing where no name is close."""
    by_model = {name.rpartition("/")[2].lower(): name for name in names}
    close = get_close_matches(typed.rpartition("/")[2].lower()[:100], by_model, cutoff=0.5)
    others = [by_model[name] for name in close if by_model[name] != typed]
    return f"\nDid you mean {' or '.join(others)}?" if others else ""
