"""Sizes as people type and read them."""

import re
from decimal import Decimal

from reprefix.errors import InvalidInputError

_NUMBER = r"(\d{1,18}(?:[,_]\d{3}){0,5}(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?))?"


def parse_bytes(text: str) -> int:
    """`24GiB` is a power of 1,024, and `24GB` or `24G` one of 1,000."""
    return _parse(text, _NUMBER + "b?", "a size; write it like 512MiB or 24GB")


def parse_count(text: str) -> int:
    """`8k` is 8,000, `8Ki` is 8,192, and `7B` is seven billion."""
    return _parse(re.sub(r"[bB]\s*$", "G", text), _NUMBER, "a count; write it like 8192, 8k or 5M", text)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_count(count: float) -> str:
    for unit in ("", "k", "M"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}B"


def _parse(text: str, pattern: str, wanted: str, typed: str | None = None) -> int:
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if not match:
        raise InvalidInputError(f"{typed or text!r} is not {wanted}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number.replace(",", "")) * (1024 if binary else 1000) ** power)
