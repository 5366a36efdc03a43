"""Responses kept in memory, for `previous_response_id`."""

from collections import Counter, OrderedDict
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
    """When full, the tenant that holds most loses its least recently used. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._entries: dict[str, OrderedDict[str, tuple[Stored, int]]] = {}
        self._held_bytes: Counter[str] = Counter()
        self._free_bytes = max_bytes
        self._lock = Lock()

    def add(self, tenant: str, name: str, stored: Stored) -> None:
        size = stored.size
        with self._lock:
            self._entries.setdefault(tenant, OrderedDict())[name] = stored, size
            self._held_bytes[tenant] += size
            self._free_bytes -= size
            while self._free_bytes < 0:
                [(largest, _)] = self._held_bytes.most_common(1)
                self._drop(largest, next(iter(self._entries[largest])))

    def get(self, tenant: str, name: str) -> Stored:
        with self._lock:
            self._require(tenant, name)
            self._entries[tenant].move_to_end(name)
            return self._entries[tenant][name][0]

    def remove(self, tenant: str, name: str) -> None:
        with self._lock:
            self._require(tenant, name)
            self._drop(tenant, name)

    def _require(self, tenant: str, name: str) -> None:
        if name not in self._entries.get(tenant, ()):
            raise RefusedError(404, f"the response {name[:200]!r} is not stored, or no longer")

    def _drop(self, tenant: str, name: str) -> None:
        _, size = self._entries[tenant].pop(name)
        self._held_bytes[tenant] -= size
        self._free_bytes += size
        if not self._entries[tenant]:
            del self._entries[tenant], self._held_bytes[tenant]
