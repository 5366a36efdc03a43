"""What one connection may cost: the size and depth of its body, and how long we wait for it."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from reprefix.errors import InvalidInputError
from reprefix.formats import decode
from reprefix.sizes import format_bytes
from reprefix.web.statuses import RefusedError

MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 128
MAX_PUNCTUATION = 2_000_000  # bounds the number of values, each of which takes far more memory than text
PATIENCE_S = 60.0


async def read_body(
    request: web.BaseRequest, max_bytes: int = MAX_BODY_BYTES, patience_s: float = PATIENCE_S
) -> bytes:
    """The body, decompressed. Raises RefusedError (408, 413) or InvalidInputError."""
    too_large = f"the request body is larger than {format_bytes(max_bytes)}"
    if (request.content_length or 0) > max_bytes:
        raise RefusedError(413, too_large)
    chunks, size = [], 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(patience_s):
                chunks.append(await request.content.readany())
            if (size := size + len(chunks[-1])) > max_bytes:
                raise RefusedError(413, too_large)
    except TimeoutError:
        raise RefusedError(408, f"the request body stalled for {patience_s:g} s") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InvalidInputError("the request body does not match its length or encoding") from error
    return b"".join(chunks)


def decode_document(body: bytes, max_containers: int = MAX_PUNCTUATION) -> dict[str, Any]:
    """A JSON object no deeper than MAX_DEPTH, so that whatever walks it later may recurse."""
    if len(body) > MAX_PUNCTUATION and sum(map(body.count, b",[{")) > MAX_PUNCTUATION:
        raise RefusedError(413, f"the request body has more than {MAX_PUNCTUATION:,} commas and brackets")
    document = decode(body.removeprefix(BOM_UTF8))
    level: list[Any] = [document]
    containers = 0
    for _ in range(MAX_DEPTH):
        if (containers := containers + len(level)) > max_containers:
            raise RefusedError(413, f"the request body has more than {max_containers:,} objects and lists")
        members = (node.values() if type(node) is dict else node for node in level)
        level = [child for children in members for child in children if type(child) in (dict, list)]
        if not level:
            return document
    raise InvalidInputError(f"the request body is nested more than {MAX_DEPTH} levels deep")


async def patiently(request: web.BaseRequest, write: Awaitable[None], patience_s: float = PATIENCE_S) -> None:
    """Await a write to the client. One who has stopped reading is cut off, with ConnectionResetError."""
    try:
        async with asyncio.timeout(patience_s):
            await write
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError("the client stopped reading") from None
