"""Where calls go. Every one, pings too, leaves through an `Upstream`."""

from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol
from urllib.request import getproxies, proxy_bypass

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from reprefix.chat.request import Request
from reprefix.errors import InvalidInputError
from reprefix.web.gate import is_loopback
from reprefix.web.statuses import RefusedError

CONNECT_TIMEOUT_S = 10.0
ANTHROPIC = "https://api.anthropic.com"
OPENAI = "https://api.openai.com"
GEMINI = "https://generativelanguage.googleapis.com"

_HOP_BY_HOP = frozenset(
    [
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ]
)


@dataclass(frozen=True, slots=True)
class Call:
    """One request to an upstream. Its repr leaves out whatever can hold a key or a prompt."""

    method: str
    target: str = field(repr=False)  # the path and query, as the client spelled them
    headers: CIMultiDict[str] = field(repr=False)
    body: bytes | AsyncIterable[bytes] = field(
        repr=False
    )  # a stream only for a large upload, which is sent once
    tenant: str
    request: Request | None = field(default=None, repr=False)  # the prompt in the body, before our markers


class Upstream(Protocol):
    def open(self, call: Call) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send the call, and enter when its response begins. Leaving early cancels it.

        Raises aiohttp.ClientError or TimeoutError if no response begins.
        """


class Origin:
    """One base URL."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        url = parse_base_url(base_url)
        self._session = session
        self._base = str(url).rstrip("/")
        direct = is_loopback(url.host or "") or proxy_bypass(url.host or "")
        self._via = None if direct else getproxies().get(url.scheme)

    def open(self, call: Call) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            call.method,
            self._url(call.target),
            headers=call.headers,
            data=call.body or None,
            allow_redirects=False,
            proxy=self._via,
        )

    async def connect(
        self, target: str, headers: Mapping[str, str], protocols: Sequence[str], max_bytes: int
    ) -> aiohttp.ClientWebSocketResponse:
        return await self._session.ws_connect(
            self._url(target), headers=headers, protocols=protocols, proxy=self._via, max_msg_size=max_bytes
        )

    def _url(self, target: str) -> URL:
        # Base URLs are commonly written with /v1, which the client's path has too.
        base = self._base.removesuffix("/v1") if target.startswith("/v1/") else self._base
        return URL(base + target, encoded=True)


class Vendors:
    """Each call goes to the vendor whose API it speaks."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._origins = {url: Origin(session, url) for url in (ANTHROPIC, OPENAI, GEMINI)}

    def open(self, call: Call) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.origin(call.target, call.headers).open(call)

    def origin(self, target: str, headers: Mapping[str, str]) -> Origin:
        return self._origins[vendor_of(target, headers)]


def vendor_of(target: str, headers: Mapping[str, str]) -> str:
    """The vendors share paths such as /v1/models, so the key counts first: none may reach another vendor."""
    url = URL(target, encoded=True)
    key = headers.get("authorization", "").rpartition(" ")[2]
    if "anthropic-version" in headers or "x-api-key" in headers or key.startswith("sk-ant-"):
        return ANTHROPIC
    if "x-goog-api-key" in headers or "key" in url.query or key.startswith(("AIza", "ya29.")):
        return GEMINI
    if url.path.startswith("/v1/messages"):
        return ANTHROPIC
    is_gemini = url.path.startswith(("/v1beta/", "/v1alpha/", "/upload/", "/download/", "/ws/"))
    return GEMINI if is_gemini or url.path.lower().endswith(("generatecontent", ":counttokens")) else OPENAI


def parse_base_url(text: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment or url.user:
        raise InvalidInputError("an upstream is a URL such as https://host/path, with no user name or query")
    return url


def open_session() -> aiohttp.ClientSession:
    """A client that adds, keeps and decodes nothing. How long a reply may take is the caller's to decide."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
    )


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers that are meant for the other end, not for this connection."""
    local = _HOP_BY_HOP.union(headers.get("connection", "").lower().replace(",", " ").split())
    return CIMultiDict([(name, value) for name, value in headers.items() if name.lower() not in local])


def failure_of(error: Exception) -> RefusedError:
    """Why no reply began. aiohttp's own messages can quote the URL, and so a key."""
    match error:
        case TimeoutError():
            return RefusedError(504, "the upstream did not answer in time")
        case aiohttp.ClientConnectorError():
            return RefusedError(502, f"cannot connect to {error.host}:{error.port}: {error.os_error}")
        case aiohttp.ClientConnectionError():
            return RefusedError(502, "the upstream closed or reset the connection before it replied")
    return RefusedError(502, "the upstream's reply was cut short or is not valid HTTP")
