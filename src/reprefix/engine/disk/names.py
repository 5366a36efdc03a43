"""Names for entries. A name depends on all that gives the entry's bytes their meaning.

Changing what goes into a name orphans what users have stored.
"""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from reprefix.engine.adapters import CONFIG, WEIGHTS
from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cache import Namespace
from reprefix.engine.disk.entries import VERSION
from reprefix.engine.disk.folder import LEASE, PAGE
from reprefix.prefix import chain, digest

_MODEL_FILES = ("config.json", "*processor_config.json", "model*.safetensors", "model.safetensors.index.json")
_ADAPTER_FILES = (CONFIG, WEIGHTS)


class Names:
    def __init__(self, model: Path, layout: str, adapters: Mapping[str, Path]) -> None:
        weights = _content(model, _MODEL_FILES)
        self._model = digest(version=str(VERSION), weights=weights, layout=layout, order=sys.byteorder)
        self._adapters = {
            name: digest(name=name, weights=_content(path, _ADAPTER_FILES)) for name, path in adapters.items()
        }
        self.folder = self._model.hex()[:16]

    def knows(self, namespace: Namespace) -> bool:
        return namespace.adapter is None or namespace.adapter in self._adapters

    def pages(self, namespace: Namespace, tokens: Sequence[int]) -> list[str]:
        """A name for each page of the tokens, a last partial one included."""
        ids = np.array(tokens, "<i8")
        links = (ids[start : start + PAGE_TOKENS].tobytes() for start in range(0, len(ids), PAGE_TOKENS))
        return [name.hex() + PAGE for name in chain(self._root(namespace), links)]

    def lease(self, namespace: Namespace, tokens: Sequence[int], ttl_s: float, name: str | None) -> str:
        ids = np.array(tokens, "<i8").tobytes()
        fields = digest(root=self._root(namespace), tokens=ids, ttl=float(ttl_s).hex(), name=name or "")
        return fields.hex() + LEASE

    def _root(self, namespace: Namespace) -> bytes:
        adapter = b"" if namespace.adapter is None else self._adapters[namespace.adapter]
        return digest(model=self._model, tenant=namespace.tenant, salt=namespace.salt, adapter=adapter)


def _content(folder: Path, patterns: Sequence[str]) -> bytes:
    """These files are the operator's, so a fast hash will do. Loading has just brought them into memory."""
    checksums = {}
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxh3_128).digest()
    return digest(**checksums)
