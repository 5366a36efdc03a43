"""A bounded map that forgets what was stored longest ago."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """It keeps two generations and drops the older whole, so storing many keys is one call into C.

    Invariant: keys that were stored together are forgotten together, unless stored again since.
    """

    def __init__(self, capacity: int) -> None:
        self._generation = capacity // 2
        self._young: dict[Hashable, Value] = {}
        self._old: dict[Hashable, Value] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Hashable) -> Value | None:
        value = self._young.get(key)
        return self._old.get(key) if value is None else value

    def get_all(self, keys: Sequence[Hashable]) -> list[Value | None]:
        return list(map(self._young.get, keys, map(self._old.get, keys)))

    def store(self, keys: Iterable[Hashable], value: Value) -> None:
        if len(self._young) >= self._generation:
            self._young, self._old = {}, self._young
        self._young.update(zip(keys, repeat(value)))
