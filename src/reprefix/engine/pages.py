"""Counts who holds each page.

Invariant: a page is free exactly when nobody holds it. A request holds each page of its table once, and
the prefix tree holds a page once for each token that it keeps there.
"""

from collections import Counter
from collections.abc import Iterable


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holds: Counter[int] = Counter()
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.total - len(self._holds)

    @property
    def touched(self) -> int:
        """Pages from this one on were never taken."""
        return len(self._holds) + len(self._returned)

    def take(self) -> int:
        """A free page, now held once. Used pages go first, so that memory is touched only as it is needed."""
        assert self.free
        page = self._returned.pop() if self._returned else len(self._holds)
        self._holds[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        self._holds.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page, count in Counter(pages).items():
            self._holds[page] -= count
            if not self._holds[page]:
                del self._holds[page]
                self._returned.append(page)

    def is_held(self, page: int) -> bool:
        return page in self._holds

    def check(self, holds: Iterable[int]) -> None:
        """Assert that `holds` are all that there are, and that every other page is free."""
        assert dict(self._holds) == Counter(holds)
        touched = sorted([*self._holds, *self._returned])
        assert touched == list(range(len(touched))) and len(touched) <= self.total
