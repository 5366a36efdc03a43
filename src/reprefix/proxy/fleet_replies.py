"""Looks at the start of a reply, and leaves all of it to be read.

Engines send a stream's headers before they compute, so a reply begins only with its body's first byte.
"""

import re
from dataclasses import dataclass
from typing import Any, cast

import aiohttp

from reprefix.proxy.reading import Reading

_MAX_OPENING_BYTES = 2**20
_CREATED_ID = re.compile(r'"(?:id|name)"\s*:\s*"((?:resp[_-]|conv_|[^"]*cachedContents/)[^"]+)"')
_END_OF_EVENT = re.compile(r"data:.*\n\r?\n")


@dataclass(frozen=True, slots=True)
class Opening:
    reply: aiohttp.ClientResponse
    text: str  # of an error, or of a reply that creates state

    @property
    def created_id(self) -> str | None:
        found = _CREATED_ID.search(self.text)
        return found[1] if found else None

    def refuses(self, field: str) -> bool:
        return self.reply.status in (400, 422) and field in self.text


async def read_opening(reply: aiohttp.ClientResponse, creates_state: bool) -> Opening:
    taken = chunk = await reply.content.readany()
    opening = Opening(reply, "")
    if creates_state or not reply.ok:
        reading = Reading(reply.headers, keep=True)
        while chunk:
            reading.feed(chunk)
            opening = Opening(reply, reading.text)
            if opening.created_id or _END_OF_EVENT.search(opening.text) or len(taken) > _MAX_OPENING_BYTES:
                break
            taken += (chunk := await reply.content.readany())
    reply.content = cast(aiohttp.StreamReader, _Rewound(taken, reply.content))
    return opening


class _Rewound:
    """A body with its start put back. aiohttp has deprecated its own way to do that."""

    def __init__(self, taken: bytes, rest: aiohttp.StreamReader) -> None:
        self._taken, self._rest = taken, rest

    async def readany(self) -> bytes:
        taken, self._taken = self._taken, b""
        return taken or await self._rest.readany()

    async def read(self) -> bytes:
        return await self.readany() + await self._rest.read()

    def at_eof(self) -> bool:
        return not self._taken and self._rest.at_eof()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rest, name)
