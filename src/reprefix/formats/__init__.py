"""The providers' API formats: parse requests, patch markers, read usage. Nothing here does I/O."""

from reprefix.formats.documents import decode, encode, get, put
from reprefix.formats.markers import MAX_MARKERS, check_markers, mark
from reprefix.formats.meter import Meter
from reprefix.formats.receipts import read_receipt, read_usage
from reprefix.formats.registry import FORMATS, Format, detect

__all__ = [
    "FORMATS",
    "MAX_MARKERS",
    "Format",
    "Meter",
    "check_markers",
    "decode",
    "detect",
    "encode",
    "get",
    "mark",
    "put",
    "read_receipt",
    "read_usage",
]
