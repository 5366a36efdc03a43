"""A backend's pages as plain bytes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from reprefix.engine.backend import Backend

_PREPARED_BYTES = 256 << 20


class PageBytes:
    def __init__(self, backend: Backend) -> None:
        self.size = backend.page_bytes
        self.layout = f"{backend.name} {backend.dtype} {tuple(backend.kv.shape[1:])}"
        self._backend = backend
        self._slot_tokens = backend.slot_tokens().to(backend.device)
        self._is_local = backend.device.type == "cpu"

    def lend(self, page: int) -> memoryview | None:
        """The page's own memory, unless it is on another device."""
        return _bytes_of(self._backend.kv[page]) if self._is_local else None

    def copy(self, page: int, tokens: int) -> memoryview:
        """The page with zeros after its first tokens, where another request's may stand."""
        return _bytes_of(self._backend.kv[page].masked_fill(self._slot_tokens >= tokens, 0).cpu())

    def fill(self, page: int, read_into: Callable[[memoryview], bool]) -> bool:
        """If the reading fails, the page is left empty."""
        target = self._backend.kv[page]
        local = target if self._is_local else torch.empty_like(target, device="cpu")
        if not read_into(_bytes_of(local)):
            self._backend.clear_page(page)
            return False
        if local is not target:
            target.copy_(local)
        return True

    def prepare(self, pages: int) -> None:
        """Touch the first pages while none is in use. Getting memory can take longer than reading into it."""
        for page in range(min(pages, len(self._backend.kv), _PREPARED_BYTES // self.size)):
            self._backend.clear_page(page)


def _bytes_of(page: Tensor) -> memoryview:
    return np.ravel(page.view(torch.uint8).numpy()).data
