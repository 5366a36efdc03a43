"""`reprefix warm`: writes a file's prompts into a cache before the first user needs them."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from multidict import CIMultiDict

from reprefix import formats
from reprefix.chat.request import Document, FormatName, Request
from reprefix.chat.usage import Usage
from reprefix.errors import InvalidInputError, ReprefixError, UnsupportedError
from reprefix.formats.segments import TTLS
from reprefix.logs.entry import Entry
from reprefix.logs.reading import Logs
from reprefix.placement.prewarm import silenced
from reprefix.providers import Chain, Rulebook, Rules
from reprefix.proxy.relay import UPSTREAM_ERRORS
from reprefix.proxy.upstream import Call, Origin, Upstream, Vendors, failure_of, open_session
from reprefix.web.gate import ANONYMOUS

TIMEOUT_S = 600.0


@dataclass(frozen=True, slots=True)
class _Api:
    path: str
    provider: str
    key_variable: str
    key_header: str = "authorization"


_APIS: Mapping[FormatName, _Api] = {
    "anthropic": _Api("/v1/messages", "anthropic", "ANTHROPIC_API_KEY", "x-api-key"),
    "chat": _Api("/v1/chat/completions", "openai", "OPENAI_API_KEY"),
    "responses": _Api("/v1/responses", "openai", "OPENAI_API_KEY"),
    "completions": _Api("/v1/completions", "openai", "OPENAI_API_KEY"),
    "gemini": _Api("/v1beta/models/{model}:generateContent", "gemini", "GEMINI_API_KEY", "x-goog-api-key"),
}


@dataclass(frozen=True, kw_only=True)
class Warmer:
    upstream_url: str | None
    key: str | None  # else each API's usual variable in `environment`
    environment: Mapping[str, str]
    headers: Mapping[str, str]
    long: bool  # buy the longer lifetime for the markers that we add

    async def warm(self, entries: Sequence[Entry]) -> AsyncIterator[tuple[Entry, Usage | str | None]]:
        """One by one, so that later prompts read what they share. Gives the usage, or what went wrong."""
        rulebook = Rulebook()
        apis = (_APIS.get(entry.request.format) for entry in entries if entry.request)
        if self.key and not self.upstream_url and len({api.provider for api in apis if api}) > 1:
            raise InvalidInputError("one --api-key would go to several vendors; set each one's variable")
        async with open_session() as session:
            upstream = Origin(session, self.upstream_url) if self.upstream_url else Vendors(session)
            for entry in entries:
                assert entry.request
                try:
                    call = self._call(entry.request, rulebook.find(entry.request.model))
                    yield entry, await _send(upstream, call)
                except ReprefixError as error:
                    yield entry, str(error)

    def _call(self, request: Request, rules: Rules | None) -> Call:
        if (api := _APIS.get(request.format)) is None:
            raise UnsupportedError("Bedrock's Converse API cannot be warmed from here")
        key = (self.key or self.environment.get(api.key_variable, "")).strip()
        if not (key or self.upstream_url):
            raise InvalidInputError(f"set {api.key_variable}, or give --api-key or --upstream")
        if not (self.upstream_url or (rules and rules.provider == api.provider)):
            raise InvalidInputError(
                f"{api.provider} is not known to cache {request.model!r}; give --upstream"
            )
        headers = CIMultiDict({"content-type": "application/json"})
        if key:
            headers[api.key_header] = f"Bearer {key}" if api.key_header == "authorization" else key
        if request.format == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        headers.update(self.headers)
        body = silenced(formats.FORMATS[request.format].parse(self._marked(request, rules)), rules)
        path = api.path.format(model=quote(request.model, safe=""))
        return Call("POST", path, headers, formats.encode(body), ANONYMOUS)

    def _marked(self, request: Request, rules: Rules | None) -> Document:
        """Without markers of its own: after tools and instructions, and either side of the last block."""
        style = formats.FORMATS[request.format].marker_style
        if request.markers or not (style and rules and request.format in rules.marker_formats):
            return request.body
        chain = Chain.of(request, rules)
        ends = (*chain.outline.segments.starts, len(chain) - 1, len(chain))
        positions = {chain.outline.markable.rfind(1, 0, end) for end in ends} - {-1}
        lifetime = rules.longest if self.long and request.format != "chat" else rules.default
        return formats.mark(request, dict.fromkeys(positions, TTLS[style][lifetime.name]))


def read_requests(path: Path) -> list[Entry]:
    """The distinct requests in a file of bodies or in a log. A bad line refuses the file, at no cost."""
    with Logs([path]) as logs:
        entries = logs.collect(lambda entry: entry)
    if logs.tally.problems:
        raise InvalidInputError(logs.tally.problems[0])
    distinct: dict[bytes, Entry] = {}
    for entry in entries:
        if entry.request and entry.operation == "generate":
            distinct.setdefault(formats.encode((entry.request.model, entry.request.body)), entry)
    if not distinct:
        raise InvalidInputError(f"{path} holds no request with a prompt")
    return list(distinct.values())


async def _send(upstream: Upstream, call: Call) -> Usage | None:
    meter = formats.Meter()
    try:
        async with asyncio.timeout(TIMEOUT_S), upstream.open(call) as reply:
            meter.feed(await reply.read())
    except UPSTREAM_ERRORS as error:
        raise failure_of(error) from None
    if reply.status >= 300:
        # The message of a 401 can quote the key.
        cause = "the key was refused" if reply.status == 401 else meter.receipt.error or reply.reason
        raise InvalidInputError(f"HTTP {reply.status}: {cause!r}")
    return meter.receipt.usage
