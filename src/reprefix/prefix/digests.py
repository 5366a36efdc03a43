"""SHA-256 names for whatever leaves the process."""

from collections.abc import Iterable
from hashlib import sha256


def digest(**fields: bytes | str) -> bytes:
    """Hash the fields in order, each with its tag and length, so that no two lists of fields collide."""
    state = sha256()
    for tag, value in fields.items():
        data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        state.update(b"%s:%d:" % (tag.encode(), len(data)))
        state.update(data)
    return state.digest()


def chain(root: bytes, links: Iterable[bytes]) -> list[bytes]:
    """Name each prefix of `links`: the n-th digest depends on the root and the first n links."""
    names = []
    for link in links:
        root = sha256(b"parent:%d:%slink:%d:%s" % (len(root), root, len(link), link)).digest()
        names.append(root)
    return names
