"""Responses kept in memory, for `previous_response_id`."""

from collections import OrderedDict
from dataclasses import dataclass, fields
from sys import getsizeof
from threading import Lock

from reprefix.chat.generation import Part, Turn
from reprefix.templates.messages import leaves
from reprefix.web.statuses import RefusedError

MAX_HISTORY_BYTES = 128 * 2**20


@dataclass(frozen=True, slots=True)
class Stored:
    turns: tuple[Turn, ...]  # the whole conversation, so that it outlives the responses before it
    response: bytes

    @property
    def size(self) -> int:
        return len(self.response) + sum(_size(part) for part in leaves(self.turns))


def _size(part: Part) -> int:
    return sum(getsizeof(getattr(part, field.name)) for field in fields(part))


class History:
    """The least recently used go first. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._entries: OrderedDict[tuple[str, str], tuple[Stored, int]] = OrderedDict()
        self._free_bytes = max_bytes
        self._lock = Lock()

    def add(self, tenant: str, name: str, stored: Stored) -> None:
        size = stored.size
        with self._lock:
            self._entries[tenant, name] = stored, size
            self._free_bytes -= size
            while self._free_bytes < 0:
                self._free_bytes += self._entries.popitem(last=False)[1][1]

    def get(self, tenant: str, name: str) -> Stored:
        with self._lock:
            self._require(tenant, name)
            self._entries.move_to_end((tenant, name))
            return self._entries[tenant, name][0]

    def remove(self, tenant: str, name: str) -> None:
        with self._lock:
            self._require(tenant, name)
            self._free_bytes += self._entries.pop((tenant, name))[1]

    def _require(self, tenant: str, name: str) -> None:
        if (tenant, name) not in self._entries:
            raise RefusedError(404, f"the response {name[:200]!r} is not stored, or no longer")
