"""Sizes as people type and read them."""

import re
from decimal import Decimal

from reprefix.errors import InvalidInputError

_SIZE = re.compile(r"(\d+(?:[,_]\d{3})*(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """`24GiB` is a power of 1,024, and `24GB` or `24G` one of 1,000."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InvalidInputError(f"{text!r} is not a size; write it like 512MiB or 24GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number.replace(",", "")) * (1024 if binary else 1000) ** power)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
