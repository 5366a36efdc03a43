"""Who may call, and which tenant a caller is."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from hashlib import scrypt
from ipaddress import ip_address

from aiohttp import web

from reprefix.prefix import digest
from reprefix.web.statuses import RefusedError

ANONYMOUS = "anonymous"
KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "authorization")

_BEARER = re.compile(r"^bearer(\s+|$)", re.IGNORECASE)
_PORT = re.compile(r":\d*$")


def credentials(request: web.BaseRequest) -> tuple[str, ...]:
    """Each distinct key in any vendor's header, or in Gemini's `?key=`."""
    values = [_BEARER.sub("", request.headers.get(name, "")) for name in KEY_HEADERS]
    return tuple(sorted({value.strip() for value in (*values, request.query.get("key", ""))} - {""}))


def tenant_id(keys: tuple[str, ...]) -> str:
    """An opaque name, the same in every process. It reaches logs, so the hash is slow to guess keys from."""
    return _stretched(digest(keys="\n".join(keys))) if keys else ANONYMOUS


@lru_cache(maxsize=4096)  # by digest, so that no key stays in memory
def _stretched(secret: bytes) -> str:
    return scrypt(secret, salt=b"reprefix tenant", n=2**11, r=8, p=1, dklen=12).hex()


def is_loopback(host: str) -> bool:
    name = host.lower().strip("[]").removesuffix(".")
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


class Gate:
    """Admits the holders of `keys`. With none it admits any program, but no web page from elsewhere."""

    def __init__(self, host: str, keys: Iterable[str] = ()) -> None:
        self._is_local = is_loopback(host)
        # Looked up by digest, so that the time a comparison takes says nothing about a key.
        self._tenants = {digest(key=key): tenant_id((key,)) for key in keys}

    @property
    def tenants(self) -> tuple[str, ...]:
        """One for each configured key."""
        return tuple(self._tenants.values())

    def admit(self, request: web.BaseRequest) -> str:
        """The caller's tenant id. Raises RefusedError with 401 or 403."""
        offered = credentials(request)
        if not self._tenants:
            self._refuse_foreign_pages(request)
            return tenant_id(offered)
        for key in offered:
            if tenant := self._tenants.get(digest(key=key)):
                return tenant
        raise RefusedError(401, "the API key is not valid" if offered else "this server needs an API key")

    def admit_monitor(self, request: web.BaseRequest) -> None:
        """Totals move with every tenant's hits, so only a local program reads them without a key."""
        with suppress(RefusedError):
            self._refuse_foreign_pages(request)
            if self._is_local:
                return
        self.admit(request)

    def _refuse_foreign_pages(self, request: web.BaseRequest) -> None:
        host = request.headers.get("host", "localhost")
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if self._is_local and not is_loopback(_PORT.sub("", host)):
            raise RefusedError(403, "a local server without API keys answers only to localhost or 127.0.0.1")
        origin = request.headers.get("origin", host).split("://")[-1]
        site = request.headers.get("sec-fetch-site", "none")
        if origin.lower() != host.lower() or site not in ("none", "same-origin"):
            raise RefusedError(403, "a server without API keys does not answer web pages of other origins")
